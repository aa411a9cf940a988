package tensor

import (
	"errors"
	"fmt"
	"regexp"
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

// These match the few Python literals of a header whose spaces have been made single.
const (
	pythonString  = `'[^']*'|"[^"]*"`
	pythonNatural = `\d{1,20}L? ?` // Python 2 marks its long integers
)

var (
	pythonItem  = regexp.MustCompile(`^ ?(` + pythonString + `) ?: ?(` + pythonString + `|[(\[].*?[)\]]|\w+) ?,?`)
	pythonTuple = regexp.MustCompile(`^\( ?(` + pythonNatural + `, ?)*(` + pythonNatural + `)?\)$`)
)

// parseNPYHeader reads a dict literal with each of the three keys, in any order.
func parseNPYHeader(header string) (array npyArray, _ error) {
	rest, ok := strings.CutPrefix(strings.Join(strings.Fields(header), " "), "{")
	if !ok {
		return array, fmt.Errorf("expected a dict, found %.40q", header)
	}
	missing := []string{"descr", "fortran_order", "shape"}
	for more := true; strings.TrimSpace(rest) != "}"; {
		item := pythonItem.FindStringSubmatch(rest)
		if item == nil || !more {
			return array, fmt.Errorf("expected the next 'key': value or the end of the header, found %.40q", rest)
		}
		key := unquote(item[1])
		i := slices.Index(missing, key)
		if i < 0 {
			return array, fmt.Errorf("unknown or duplicate key %.40q", key)
		}
		if err := array.set(key, item[2]); err != nil {
			return array, err
		}
		missing = slices.Delete(missing, i, i+1)
		rest, more = rest[len(item[0]):], strings.HasSuffix(item[0], ",")
	}
	if len(missing) > 0 {
		return array, fmt.Errorf("%s is missing", missing[0])
	}
	return array, nil
}

func unquote(literal string) string { return literal[1 : len(literal)-1] }

// set takes the literal that a header gives for a key.
func (a *npyArray) set(key, value string) (err error) {
	switch key {
	case "descr":
		if !strings.ContainsAny(value[:1], `'"`) {
			return errors.New("descr is not a string, and structured dtypes are not supported")
		}
		a.dtype, err = parseDescr(unquote(value))
		a.bigEndian = value[1] == '>' && a.dtype.Bits() > 8
	case "fortran_order":
		a.fortran = value == "True"
		if !a.fortran && value != "False" {
			return fmt.Errorf("fortran_order must be True or False, not %.40q", value)
		}
	default:
		if !pythonTuple.MatchString(value) {
			return fmt.Errorf("shape must be a tuple of non-negative integers, not %.40q", value)
		}
		for digits := range strings.FieldsFuncSeq(value, func(r rune) bool { return r < '0' || r > '9' }) {
			dim, err := parseNatural(digits)
			if err != nil {
				return err
			}
			a.shape = append(a.shape, dim)
		}
	}
	return err
}
