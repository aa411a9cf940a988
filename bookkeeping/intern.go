package bookkeeping

// symbol stands for an interned string. Symbol 0 is the empty string, which is
// not counted.
type symbol uint32

// interner keeps one copy of each string for as long as it has users.
type interner struct {
	index   map[string]symbol
	entries []interned
	free    []symbol
}

type interned struct {
	text  string // empty while the entry is free
	users int
}

// intern returns the symbol for text. The caller must retain it.
func (t *interner) intern(text string) symbol {
	sym, ok := t.index[text]
	if ok || text == "" {
		return sym
	}
	if last := len(t.free) - 1; last >= 0 {
		sym, t.free = t.free[last], t.free[:last]
	} else {
		sym = symbol(len(t.entries))
		t.entries = append(t.entries, interned{})
	}
	t.entries[sym].text = text
	t.index[text] = sym
	return sym
}

func (t *interner) text(sym symbol) string { return t.entries[sym].text }

// is reports whether sym, which may have been freed since, stands for text.
func (t *interner) is(sym symbol, text string) bool {
	return t.entries[sym].text == text && (text != "" || sym == 0)
}

func (t *interner) retain(sym symbol) {
	if sym != 0 {
		t.entries[sym].users++
	}
}

func (t *interner) release(sym symbol) {
	if sym == 0 {
		return
	}
	e := &t.entries[sym]
	e.users--
	if e.users == 0 {
		delete(t.index, e.text)
		e.text = ""
		t.free = append(t.free, sym)
	}
}
