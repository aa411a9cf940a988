package termtext

import (
	"os"

	"golang.org/x/term"
)

// Screen describes where lines go. A zero Width or Height is no limit.
type Screen struct {
	Width, Height int
	Colour        bool
}

// IsCapable reports whether a file is a terminal that understands escapes.
func IsCapable(file *os.File) bool {
	return term.IsTerminal(int(file.Fd())) && os.Getenv("TERM") != "dumb"
}

// ScreenOf describes a file as it is now. One that is no terminal has no limits
// and no colour.
func ScreenOf(file *os.File) Screen {
	width, height, err := term.GetSize(int(file.Fd()))
	if err != nil {
		return Screen{}
	}
	return Screen{width, height, IsCapable(file) && os.Getenv("NO_COLOR") == ""}
}
