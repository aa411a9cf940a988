package bulk

// Fill spreads bytes that came with their descriptors over the runs that a pull would have filled.
func Fill(runs [][]byte, inline []byte) {
	for _, run := range runs {
		inline = inline[copy(run, inline):]
	}
}
