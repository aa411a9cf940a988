package tensor

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// npyArray is what an npy header says.
type npyArray struct {
	dtype              DType
	bigEndian, fortran bool
	shape              []int64
	start, size        int64 // of its data
}

var npyKeys = [...]string{"descr", "fortran_order", "shape"}

// parseNPYHeader reads a dict literal with each of npyKeys, in any order.
func parseNPYHeader(header string) (npyArray, error) {
	var array npyArray
	var seen [len(npyKeys)]bool
	c := &pythonCursor{rest: header}
	err := c.sequence("{", "}", func() error {
		key, err := c.text()
		if err != nil {
			return err
		}
		i := slices.Index(npyKeys[:], key)
		switch {
		case i < 0:
			return fmt.Errorf("unknown key %.40q", key)
		case seen[i]:
			return fmt.Errorf("duplicate key %q", key)
		case !c.accept(":"):
			return c.expected("a colon")
		}
		seen[i] = true
		return array.parseValue(c, key)
	})
	if err != nil {
		return array, err
	}
	c.skipSpace()
	if c.rest != "" {
		return array, c.expected("the end of the header")
	}
	if i := slices.Index(seen[:], false); i >= 0 {
		return array, fmt.Errorf("%s is missing", npyKeys[i])
	}
	return array, nil
}

func (a *npyArray) parseValue(c *pythonCursor, key string) error {
	switch key {
	case "descr":
		if c.accept("[") || c.accept("(") {
			return errors.New("structured dtypes are not supported")
		}
		descr, err := c.text()
		if err != nil {
			return err
		}
		a.dtype, err = parseDescr(descr)
		a.bigEndian = strings.HasPrefix(descr, ">") && a.dtype.Bits() > 8
		return err
	case "fortran_order":
		a.fortran = c.accept("True")
		if !a.fortran && !c.accept("False") {
			return c.expected("True or False")
		}
		return nil
	default:
		return c.sequence("(", ")", func() error {
			dim, err := c.natural()
			a.shape = append(a.shape, dim)
			return err
		})
	}
}

// pythonCursor reads the few Python literals that an npy header is made of.
type pythonCursor struct{ rest string }

func (c *pythonCursor) skipSpace() { c.rest = strings.TrimLeft(c.rest, " \t\r\n") }

// accept consumes token if it comes next.
func (c *pythonCursor) accept(token string) (ok bool) {
	c.skipSpace()
	c.rest, ok = strings.CutPrefix(c.rest, token)
	return ok
}

func (c *pythonCursor) expected(what string) error {
	return fmt.Errorf("expected %s, found %.20q", what, c.rest)
}

// sequence calls item for each comma-separated item between two brackets.
func (c *pythonCursor) sequence(opening, closing string, item func() error) error {
	if !c.accept(opening) {
		return c.expected(opening)
	}
	for more := true; !c.accept(closing); more = c.accept(",") {
		if !more {
			return c.expected("a comma or " + closing)
		}
		if err := item(); err != nil {
			return err
		}
	}
	return nil
}

func (c *pythonCursor) text() (string, error) {
	for _, quote := range []string{"'", `"`} {
		if !c.accept(quote) {
			continue
		}
		text, rest, ok := strings.Cut(c.rest, quote)
		if !ok {
			return "", c.expected("a closing quote")
		}
		c.rest = rest
		return text, nil
	}
	return "", c.expected("a string")
}

func (c *pythonCursor) natural() (int64, error) {
	c.skipSpace()
	rest := strings.TrimLeft(c.rest, "0123456789")
	digits := c.rest[:len(c.rest)-len(rest)]
	if digits == "" {
		return 0, c.expected("a non-negative integer")
	}
	c.rest = strings.TrimPrefix(rest, "L") // Python 2 marks its long integers
	return parseNatural(digits)
}
