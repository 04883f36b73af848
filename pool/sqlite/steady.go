package sqlite

import "slices"

// SQLite makes each row only when it is asked, and the search for one may take any time. A result can be cached only once its end
// has been seen, so a read goes one row further than its caller has asked if its program proves that this costs next to nothing.

// steady reports whether every way from a row leads to the next row or the end, with no loop and only through instructions that
// take no time. That holds for a lookup by a unique key, an aggregate, LIMIT 1, sorted output, and a scan that skips no row.
func steady(program []instruction) bool {
	for at, i := range program {
		if i.op != "ResultRow" {
			continue
		}
		w := walk{program: program, row: at, arrives: map[step]bool{}}
		if !w.from(step{at: at + 1}) {
			return false
		}
	}
	return len(program) > 0
}

// step is a point on a way through a program.
type step struct {
	at       int
	advanced bool // some cursor has moved on since the last row
}

// walk follows all ways from one row.
type walk struct {
	program []instruction
	row     int           // the address of the instruction that made it
	arrives map[step]bool // false while the ways from a step are being followed, so that a loop fails
}

func (w *walk) from(s step) bool {
	if arrives, seen := w.arrives[s]; seen || s.at >= len(w.program) {
		return arrives
	}
	w.arrives[s] = false
	next, quick := w.after(s)
	w.arrives[s] = quick && !slices.ContainsFunc(next, func(s step) bool { return !w.from(s) })
	return w.arrives[s]
}

// after returns the steps that may follow one, and whether its instruction is known to take no time.
func (w *walk) after(s step) (next []step, quick bool) {
	i := w.program[s.at]
	on, jump := step{s.at + 1, s.advanced}, step{i.p2, s.advanced}
	switch i.op {
	case "ResultRow", "Halt":
		return nil, true
	case "Goto":
		return []step{jump}, true
	case "Next", "Prev", "SorterNext":
		return []step{on, {at: i.p2, advanced: true}}, true
	case "DecrJumpZero":
		if w.startsAtOne(i.p1) { // LIMIT 1
			return []step{jump}, true
		}
		return []step{on, jump}, true
	case "IfPos":
		if !s.advanced && i.p3 == 0 && w.program[on.at].op == "NullRow" { // the LEFT JOIN has just had its row
			return []step{jump}, true
		}
		if i.p3 > 0 && s.at < w.row && w.row < i.p2 { // the OFFSET has been used up
			return []step{on}, true
		}
		return []step{on, jump}, true
	case "IdxGT", "IdxGE", "IdxLT", "IdxLE", "Eq", "Ne", "Gt", "Ge", "Lt", "Le", "IsNull", "NotNull", "If", "IfNot", "IfNullRow":
		return []step{on, jump}, true
	case "Column", "Rowid", "IdxRowid", "DeferredSeek", "SorterData", "Copy", "SCopy", "RealAffinity", "Null", "NullRow", "Integer",
		"String8", "Variable", "AddImm", "Noop", "Close":
		return []step{on}, true
	}
	return nil, false
}

// startsAtOne reports whether the only constant that the program puts in a counter is 1.
func (w *walk) startsAtOne(register int) bool {
	found := false
	for _, i := range w.program {
		if i.op == "Integer" && i.p2 == register {
			if i.p1 != 1 {
				return false
			}
			found = true
		}
	}
	return found
}
