package sqlite

import (
	"database/sql/driver"
	"slices"
	"strings"

	"github.com/dblease/dblease/internal/sqltext"
)

// This file reads the programs into which SQLite compiles statements.

// plan is what a statement's program shows.
type plan struct {
	examined bool
	loopFree bool // no instruction can repeat
	steady   bool // after a row, the next one or the end comes at once
	bounded  bool // it is loop-free, and can wait for no lock
	reach    reach
}

// reach says whether a write needs the main file's write lock.
type reach uint8

const (
	reachUnknown reach = iota
	reachesMain
	reachesOthers
)

// instruction is one row of EXPLAIN.
type instruction struct {
	op         string
	p1, p2, p3 int
}

// explain returns the program of a single statement, or nil if it does not compile.
func (c *conn) explain(s *statement, args []driver.NamedValue) (program []instruction) {
	rows, _ := c.ask("EXPLAIN "+s.First, args...)
	for _, row := range rows {
		program = append(program, instruction{row[1].(string), int(row[2].(int64)), int(row[3].(int64)), int(row[4].(int64))})
	}
	return program
}

// writesMain reports whether a statement that writes something needs the main file's write lock.
func (c *conn) writesMain(s *statement, args []driver.NamedValue) bool {
	if s.Script || s.Data && !c.others {
		return true
	}
	if s.reach == reachUnknown {
		program := c.explain(s, args)
		if s.reach = reachesOthers; program == nil || slices.ContainsFunc(program, locksMain) {
			s.reach = reachesMain
		}
	}
	return s.reach == reachesMain
}

func locksMain(i instruction) bool {
	const main, passive = 0, 0
	switch i.op {
	case "Transaction":
		return i.p1 == main && i.p2 != 0
	case "Vacuum": // p2 is the file of VACUUM INTO
		return i.p1 == main && i.p2 == 0
	case "Checkpoint":
		return i.p2 != passive
	}
	return i.op == "SqlExec"
}

// examineOrGuess spares code that puts its values in the text an EXPLAIN for each. A statement is taken to be as steady as
// the last one that differed only in those.
func (c *conn) examineOrGuess(s *statement, args []driver.NamedValue) {
	form := sqltext.SQLite.Mask(s.query)
	if form == c.lastForm.text {
		s.examined, s.steady = true, c.lastForm.steady
		return
	}
	if c.examine(s, args); !strings.HasSuffix(form, "…") && !strings.Contains(sqltext.FoldASCII(form), "limit") {
		c.lastForm = lastForm{form, s.steady}
	}
}

type lastForm struct {
	text   string
	steady bool
}

// examine finds out how a read runs.
func (c *conn) examine(s *statement, args []driver.NamedValue) {
	program := c.explain(s, args)
	s.examined, s.loopFree, s.steady = true, loopFree(program), steady(program)
}

func loopFree(program []instruction) bool {
	for at, i := range program {
		switch i.op {
		case "Goto": // the last one leads back from the prologue, which runs once
			if i.p2 <= at && at != len(program)-1 {
				return false
			}
		case "Init", "Halt", "Transaction", "TableLock", "OpenRead", "Variable", "Integer", "Int64", "Real", "String8",
			"Null", "Copy", "SCopy", "Affinity", "RealAffinity", "Cast", "MustBeInt", "SeekRowid", "NotExists", "SeekGE",
			"IdxGT", "DeferredSeek", "IdxRowid", "Rowid", "Column", "ResultRow", "DecrJumpZero", "IsNull", "NotNull",
			"If", "IfNot", "IfPos", "NullRow", "Eq", "Ne", "Lt", "Le", "Gt", "Ge", "Add", "Subtract", "Concat", "Noop":
		default:
			return false
		}
	}
	return len(program) > 0
}

// steady reports whether the program does no search between a row and the next row or the end. That holds for a lookup
// by a unique key, an aggregate, LIMIT 1, sorted output, and a scan that skips no row.
func steady(program []instruction) bool {
	for at, i := range program {
		if i.op != "ResultRow" {
			continue
		}
		from := at + 1
		if next := program[from]; next.op == "DecrJumpZero" && slices.Contains(program, instruction{"Integer", 1, next.p1, 0}) {
			from = next.p2
		}
		for ; from < len(program) && program[from].op != "Halt"; from++ {
			switch later := program[from]; later.op {
			case "Next", "Prev", "SorterNext":
				if later.p2 > at || !onlyCopies(program[later.p2:at], from) {
					return false
				}
			case "VNext", "Yield", "Gosub", "Return", "Rewind", "Last", "VFilter", "Count":
				return false
			}
		}
	}
	return len(program) > 0
}

// onlyCopies reports whether the body of the loop that ends at the given address yields every row that it visits.
func onlyCopies(body []instruction, end int) bool {
	return !slices.ContainsFunc(body, func(i instruction) bool {
		switch i.op {
		case "Column", "Rowid", "IdxRowid", "DeferredSeek", "SorterData", "Copy", "SCopy", "RealAffinity", "Null", "Integer",
			"String8", "Variable", "Noop":
			return false
		case "IdxGT", "IdxGE", "IdxLT", "IdxLE", "Gt", "Ge", "Lt", "Le":
			return i.p2 <= end // otherwise it is the end of the range
		}
		return true
	})
}
