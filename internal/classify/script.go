package classify

import (
	"slices"
	"strings"

	"github.com/dblease/dblease/internal/sqltext"
)

// Fate says what a script means to do with a transaction.
type Fate uint8

// The fates.
const (
	NotItsOwn  Fate = iota // the script did not begin it
	LeavesOpen             // the script began it, for its caller to end
	Ends                   // the script began it, and has a statement that ends it
)

// FateOfTx returns the fate of the last transaction that a script has begun. The script has got as far as the given number of
// its boundaries, which are the statements that begin or end a transaction or a savepoint. inTx says whether a transaction
// was open before it.
func FateOfTx(dialect sqltext.Dialect, script string, inTx bool, boundaries int) Fate {
	tx, fate := transaction{dialect: dialect, open: inTx}, NotItsOwn
	for s := range dialect.Statements(script) {
		if fate == LeavesOpen && isUnclosed(s.Tokens[len(s.Tokens)-1]) {
			return Ends // a quote has swallowed the rest
		}
		if !isBoundary(s.Tokens) {
			continue
		}
		boundaries--
		ended, began := tx.follow(s.Tokens)
		if ended && fate == LeavesOpen {
			fate = Ends
		}
		if began && boundaries >= 0 {
			fate = LeavesOpen
		}
	}
	return fate
}

func isUnclosed(t sqltext.Token) bool {
	return (t.Text[0] == '\'' || t.Text[0] == '"') && strings.Count(t.Text, t.Text[:1])%2 == 1
}

func isBoundary(ts sqltext.Tokens) bool {
	return ts.At(0).Is("begin", "start", "savepoint", "commit", "end", "rollback", "abort", "release") ||
		ts.At(0).Is("prepare") && ts.At(1).Is("transaction")
}

// transaction follows a script's boundaries as the engine would.
type transaction struct {
	dialect    sqltext.Dialect
	open       bool
	savepoints []string // if SQLite began it with the first of these, whose release then commits it
}

func (t *transaction) follow(ts sqltext.Tokens) (ended, began bool) {
	verb, name, wasOpen := ts[0], ts[len(ts)-1].Value(), t.open
	switch {
	case verb.Is("begin", "start"):
		t.open = true
	case verb.Is("savepoint"):
		if t.dialect == sqltext.SQLite && (!t.open || len(t.savepoints) > 0) {
			t.open = true
			t.savepoints = append(t.savepoints, name)
		}
	case verb.Is("release"):
		if at := t.find(name); at >= 0 {
			t.savepoints = t.savepoints[:at]
			t.open = at > 0
		}
	case ts.Index("to") > 0:
		if at := t.find(name); at >= 0 {
			t.savepoints = t.savepoints[:at+1]
		}
	case ts.Has("and", "chain"):
		return wasOpen, wasOpen
	default:
		t.open = false
		t.savepoints = nil
	}
	return wasOpen && !t.open, !wasOpen && t.open
}

// find returns the position of the newest savepoint of a name, or -1.
func (t *transaction) find(name string) int {
	for at, known := range slices.Backward(t.savepoints) {
		if known == name {
			return at
		}
	}
	return -1
}
