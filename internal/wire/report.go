package wire

// DrainReport says how a drain ended.
type DrainReport struct {
	// Clean says that nothing was left. Otherwise the deadline came first.
	Clean   bool    `json:"clean"`
	Seconds float64 `json:"seconds"`

	// What was left: passes in this worker's channels, its clients' passes that
	// were on their way or in peers' channels, and who still held memory.
	Channels []ChannelStatus `json:"channels"`
	Outgoing int             `json:"outgoing"`
	Holders  []HolderStatus  `json:"holders"`

	// Keys are lost with the worker. A drain does not wait for them.
	Keys []KeyStatus `json:"keys"`
}

// ReloadReport says what a reload did.
type ReloadReport struct {
	// OK is false if the old configuration was kept, and Errors then says why.
	OK      bool     `json:"ok"`
	Version int      `json:"version"` // of the configuration in force, from 1
	Errors  []string `json:"errors"`
	Changed []string `json:"changed"` // fields that were applied
	Restart []string `json:"restart"` // fields that differ but need a restart, and were left alone
}
