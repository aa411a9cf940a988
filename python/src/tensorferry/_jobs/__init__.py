"""Jobs, for those who submit them and those who run them."""
