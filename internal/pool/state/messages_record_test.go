package state

import (
	"cmp"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/tensorferry/tensorferry/internal/pool/agent"
	"github.com/tensorferry/tensorferry/internal/testutil/record"
)

// A worker and its coordinator may be of different releases, so the JSON between them is a promise.
func TestPoolProtocolIsRecorded(t *testing.T) {
	var lines []string
	inside := make(map[reflect.Type]string) // the structs on the way to a field, with their paths
	var walk func(path string, of reflect.Type)
	walk = func(path string, of reflect.Type) {
		switch kind := of.Kind(); {
		case kind == reflect.Pointer:
			walk(path, of.Elem())
		case of.Implements(reflect.TypeFor[json.Marshaler]()), of == reflect.TypeFor[[]byte]():
			lines = append(lines, fmt.Sprint(path, ": ", of))
		case kind == reflect.Slice, kind == reflect.Array:
			walk(path+"[]", of.Elem())
		case kind == reflect.Map:
			walk(path+".*", of.Elem())
		case inside[of] != "":
			lines = append(lines, fmt.Sprint(path, ": as ", inside[of]))
		case kind == reflect.Struct:
			inside[of] = path
			defer delete(inside, of)
			for field := range of.Fields() {
				if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); field.Anonymous && name == "" {
					walk(path, field.Type)
				} else if field.IsExported() && name != "-" {
					walk(path+"."+cmp.Or(name, field.Name), field.Type)
				}
			}
		default:
			lines = append(lines, fmt.Sprint(path, ": ", kind))
		}
	}
	for _, message := range []reflect.Type{reflect.TypeFor[Hello](), reflect.TypeFor[Report](), reflect.TypeFor[Notice]()} {
		walk(message.Name(), message)
	}
	walk("agent.Request", reflect.TypeFor[agent.Request]())
	walk("agent.Reply", reflect.TypeFor[agent.Reply]())
	record.File{Path: "../../../api/pool.txt"}.Check(t, lines)
}
