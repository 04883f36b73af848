package view

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/internal/native"
	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/catalog"
)

const (
	keptVerdicts = 2048
	keptPaths    = 16 << 10
	keptLength   = 16 << 10 // a longer statement is judged anew each time
)

// Statement is a text, with what its words and the catalog show of it. It never changes once Judge has returned it, apart from
// its pace.
type Statement struct {
	classify.Verdict
	Found catalog.Finding
	SQL   string

	version *version       // of the schema by which it was judged
	path    string         // the search path by which it was judged
	private bool           // its names may mean temporary objects
	pace    *atomic.Uint32 // nil unless Judge has made it
}

type statementKey struct{ path, sql string }

// OfBackend implements [pool.Opaque].
func (*Statement) OfBackend() {}

// Doubts implements [native.Doubtful].
func (s *Statement) Doubts() []native.Doubt { return s.Found.Doubts }

// AllSets returns the settings that the statement, or a function that it calls, may change.
func (s *Statement) AllSets() classify.Settings { return s.Sets | s.Found.Sets }

// ChangesNothing reports whether the statement is proved to be one query with no effect on the data or the connection.
func (s *Statement) ChangesNothing() bool {
	hidden := s.Opaque || s.Found.MaySetState || s.Found.MayAlter || s.AllSets() != 0
	return s.IsRead() && !hidden && !s.AsksLastWrite && !s.Found.AsksLastWrite
}

// Portable reports whether another connection to the same server would answer the statement as this one does.
func (s *Statement) Portable() bool {
	return s.IsRead() && !s.OfServer && !s.Found.OfServer && !s.Found.Temporary
}

// OnStandby reports whether a standby would too.
func (s *Statement) OnStandby() bool { return s.Portable() && !s.Found.Unlogged }

// Pace says how a statement's last run went, on whichever connection that was.
type Pace uint32

// The paces.
const (
	Fast Pace = iota
	Slow
	Stopped // it was slow, and had to be cancelled
)

// Pace returns what NotePace was last told.
func (s *Statement) Pace() Pace {
	if s.pace == nil {
		return Fast
	}
	return Pace(s.pace.Load())
}

// NotePace follows a run of the statement.
func (s *Statement) NotePace(p Pace) {
	if s.pace != nil && s.Pace() != p {
		s.pace.Store(uint32(p))
	}
}

// reliesOnPath reports whether another search path could make the statement worse than its verdict says.
func (s *Statement) reliesOnPath() bool { return len(s.Uses) > 0 && !s.Class.Has(pool.Doubt) }

// Anything returns the statement that stands for the user's own calls of pgx, which may do anything and change the schema.
func (v *View) Anything() *Statement {
	return &Statement{
		Verdict: classify.Verdict{Class: pool.Doubt, Script: true}, Found: catalog.Finding{MayAlter: true},
		version: v.schema.Current(), private: true,
	}
}

// Nothing returns the statement that stands for a text which is only to be described.
func (v *View) Nothing() *Statement { return &Statement{version: v.schema.Current()} }

// Judge finds out what a text would do on this connection now. KeepUp must come first. It fails only if the statement would too.
func (v *View) Judge(ctx context.Context, sql string) (*Statement, error) {
	s, err := v.judge(ctx, sql, true)
	if err != nil || v.trusted || len(s.Uses) == 0 {
		return s, err
	}
	unchecked := *s
	unchecked.distrust(s.Class.Has(pool.Write) || s.Found.Own)
	return &unchecked, nil
}

// Recognize is Judge for another caller's text, about which it asks no question. It returns nil, or a statement that is in doubt, if
// that leaves it unsure.
func (v *View) Recognize(sql string) *Statement {
	if !v.trusted || v.pathInDoubt || len(sql) > keptLength {
		return nil
	}
	s, _ := v.judge(context.Background(), sql, false) // only a question can fail
	return s
}

// distrust makes a statement take the safe way, because what the catalog says of it is missing or may be out of date. It is not
// cached, no standby answers it, and no other tenant gets its plan. If it may run code of the user's, it also counts as a write
// to every table, and the connection is reset.
func (s *Statement) distrust(runsCode bool) {
	s.Class |= pool.Volatile
	s.Found.OfServer = true
	s.Found.FoldsSettings = true
	s.Opaque = s.Opaque || runsCode
	s.Found.MaySetState = s.Found.MaySetState || runsCode
}

func (v *View) judge(ctx context.Context, sql string, mayAsk bool) (*Statement, error) {
	current := v.schema.Current()
	if path := v.knownPath(current); path != nil && !v.alone(path) {
		s, ok := current.Known.statements.Get(statementKey{path.text, sql})
		if ok && (!v.pathInDoubt || !s.reliesOnPath()) {
			return s, nil
		}
	}
	if v.pathInDoubt {
		v.forgetPath()
		return v.judge(ctx, sql, mayAsk)
	}
	if len(sql) <= keptLength {
		sql = strings.Clone(sql) // it may be a part of a huge string
	}
	s := &Statement{SQL: sql, version: current, Verdict: classify.Text(sqltext.Postgres, sql), pace: new(atomic.Uint32)}
	shareable, err := v.complete(ctx, s, mayAsk)
	if err != nil {
		return nil, err
	}
	if path := v.knownPath(current); shareable && path != nil && len(sql) <= keptLength {
		current.Known.statements.Add(statementKey{path.text, sql}, s)
	}
	return s, nil
}

// complete adds to a verdict from the catalog, and reports whether it then holds for other connections too.
func (v *View) complete(ctx context.Context, s *Statement, mayAsk bool) (shareable bool, err error) {
	l := v.link
	switch {
	case l.Pg.ParameterStatus("standard_conforming_strings") != "on":
		s.Class |= pool.Doubt // the lexer may have misread a string
		return false, nil
	case len(s.Alters) > 0 && !s.Script && !mayAsk:
		return false, nil
	case len(s.Alters) > 0 && !s.Script:
		return false, v.completeDDL(ctx, s)
	case len(s.Uses) == 0:
		return true, nil
	}
	// A question takes a transaction's snapshot, so there it may only come before a statement that does so anyway.
	mayAsk = mayAsk && (l.Idle() || !l.Failed() && s.Queries)
	basis, err := v.consult(ctx, s, mayAsk)
	if err != nil {
		return false, err
	}
	if basis > unanswered {
		v.schema.cachesIDs.Store(s.Found.CachesIDs)
		v.schema.watchesDDL.Store(s.Found.WatchesDDL)
	}
	s.private = basis <= unanswered || s.Found.Temporary
	v.addHidden(s, basis)
	return basis == shared, nil
}

// addHidden adds to a statement's class what its words do not show.
func (v *View) addHidden(s *Statement, basis basis) {
	hidden := s.Found.Class
	if hidden.Has(pool.State) && !v.schema.options.Pooled {
		hidden = hidden&^pool.State | pool.Doubt // another overload may be meant, and doubt refuses nothing
	}
	redefines := s.Script && (s.Schema || s.Replans || s.SetsPath)
	switch {
	case basis == unasked && v.link.Failed() && !s.Script:
		hidden |= pool.Volatile // it will fail
	case basis == unanswered && !slices.ContainsFunc(s.Uses, mayBeOwnFunction):
		s.distrust(true)
	case basis <= unanswered, (redefines || s.SetsPath) && s.Found.Own: // its functions may find other names by then
		hidden |= pool.Doubt
	case redefines:
		s.Opaque = true
	}
	s.Class |= hidden
	if hidden.Has(pool.Write) || s.Script && s.Found.Class.Has(pool.Doubt) {
		s.Class &^= pool.NeedsLease
	}
}

func mayBeOwnFunction(u classify.Use) bool {
	return u.Kind == classify.Function && u.Sure && (u.Name.Schema != "" || !classify.Everyday(u.Name.Name))
}

// completeDDL finds out whether a statement changes only a temporary table, which is of no concern to other connections.
func (v *View) completeDDL(ctx context.Context, s *Statement) error {
	if !v.pathSet || v.link.Failed() {
		return nil
	}
	s.Uses = []classify.Use{{Kind: classify.Relation, Name: s.Alters[0]}}
	_, err := v.consult(ctx, s, true)
	if s.Found.Temporary && len(s.Found.Reads) == 1 {
		s.Schema = false
		s.Opaque = false
		s.Replans = true
	}
	return err
}
