package wire

// Fork asks the worker to hold a client's deliveries for its forked child too. It
// comes with one end of a socket, on which the child releases them.
type Fork struct {
	Last uint64 // the highest id among them; later ones are still on their way to the parent
}

func (*Fork) kind() kind { return 80 }
