package wire

import (
	"strings"
	"unicode"
	"unicode/utf8"
)

// DefaultWorker is the name of the worker that a client starts when it is given none.
const DefaultWorker = "default"

// Address names a channel or a key on a worker.
type Address struct {
	Worker, Name string
}

func (a Address) String() string { return a.Worker + "/" + a.Name }

// ParseAddress parses "worker/name". The name may hold further slashes.
func ParseAddress(s string) (Address, error) {
	worker, name, ok := strings.Cut(s, "/")
	if !ok {
		return Address{}, Errorf(Invalid, "address %.80q is not of the form WORKER/NAME", s)
	}
	if err := CheckWorkerName(worker); err != nil {
		return Address{}, err
	}
	return Address{worker, name}, CheckName("channel or key", name)
}

// ResolveAddress is ParseAddress, but takes a name with no slash for one on the worker own.
func ResolveAddress(s, own string) (Address, error) {
	if strings.Contains(s, "/") {
		return ParseAddress(s)
	}
	return Address{own, s}, CheckName("channel or key", s)
}

// CheckAddress refuses what ResolveAddress would refuse on any worker.
func CheckAddress(s string) error {
	_, err := ResolveAddress(s, "")
	return err
}

// CheckWorkerName refuses a name that could not be part of a file's name.
func CheckWorkerName(name string) error {
	if err := checkText("worker", name, MaxWorkerName); err != nil {
		return err
	}
	for i, r := range name {
		mayFollow := i > 0 && (strings.ContainsRune("._-", r) || unicode.IsMark(r))
		if !unicode.IsLetter(r) && !unicode.IsDigit(r) && !mayFollow {
			return Errorf(Invalid,
				"worker name %q must start with a letter or digit, and hold only those, '.', '_' and '-'", name)
		}
	}
	return nil
}

// CheckName refuses a name of a channel, key or client that is not one line of
// text.
func CheckName(what, name string) error {
	if err := checkText(what, name, MaxName); err != nil {
		return err
	}
	if strings.ContainsFunc(name, unicode.IsControl) {
		return Errorf(Invalid, "%s name %q holds a control character", what, name)
	}
	return nil
}

func checkText(what, name string, limit int) error {
	switch {
	case name == "":
		return Errorf(Invalid, "%s name is empty", what)
	case len(name) > limit:
		return Errorf(Invalid, "%s name %.40q... is %d bytes long; the limit is %d", what, name, len(name), limit)
	case !utf8.ValidString(name):
		return Errorf(Invalid, "%s name %q is not valid UTF-8", what, name)
	}
	return nil
}
