package wire

var jobFrames []func() Frame

// Attempt names one try at a job.
type Attempt struct {
	Job    string
	Number int // from 1
}

func (f *Attempt) fields(c *Codec) {
	text(c, &f.Job)
	unsigned(c, &f.Number)
}
