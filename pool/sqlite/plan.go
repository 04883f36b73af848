package sqlite

import (
	"database/sql/driver"
	"slices"
)

// This file reads the programs into which SQLite compiles statements.

// plan is what a statement's program shows.
type plan struct {
	runs     int  // since it was compiled
	examined bool // steady has been worked out
	steady   bool // after a row, the next one or the end comes at once
	bounded  bool // no instruction can repeat, and it can wait for no lock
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
		s.reach = reachesOthers
		if program == nil || slices.ContainsFunc(program, locksMain) {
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
