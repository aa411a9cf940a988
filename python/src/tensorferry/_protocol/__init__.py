"""The frames that are not on the hot path, and checks of what goes into them."""
