package parsetest

import (
	"encoding/binary"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// Resaved returns a text as other editors save it, by the name of each form. It
// returns none unless the text is clean: UTF-8 with LF, and no byte order mark.
func Resaved(text string) map[string][]byte {
	if !utf8.ValidString(text) || strings.ContainsAny(text, "\r\ufeff") {
		return nil
	}
	crlf := strings.ReplaceAll(text, "\n", "\r\n")
	wide := func(order binary.AppendByteOrder) (data []byte) {
		for _, unit := range utf16.Encode([]rune("\ufeff" + crlf)) {
			data = order.AppendUint16(data, unit)
		}
		return data
	}
	return map[string][]byte{
		"BOM":      []byte("\ufeff" + text),
		"CRLF":     []byte(crlf),
		"UTF-16LE": wide(binary.LittleEndian),
		"UTF-16BE": wide(binary.BigEndian),
	}
}
