package wire

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/tensor"
)

func TestLayoutCacheIsBoundedInBytesToo(t *testing.T) {
	var cache LayoutCache
	for round := range 32 {
		var table Table
		for i := range 256 {
			table.AddName(fmt.Sprintf("%04096d", round<<8|i))
			table.AddSpec(tensor.U8, nil, 0)
		}
		_, err := cache.Parse(table)
		require.NoError(t, err)
		require.LessOrEqual(t, len(cache.byHash), 4, "tables of 1 MiB each")
	}
}
