package view

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/dblease/dblease/internal/schema"
	"github.com/dblease/dblease/pool/postgres/internal/catalog"
	"github.com/dblease/dblease/pool/postgres/internal/link"
)

// This file asks about the schema on the holder's own connection, while the holder's call waits. A question that fails, or that the
// call has no time for, fails nothing. The call takes the safe way, and the question is left to the upkeep in the background.

// The questions for one call get a quarter of the time that it has left, within these bounds.
const (
	shortestQuestion = 20 * time.Millisecond
	longestQuestion  = 2 * time.Second
	shortestCheck    = 250 * time.Millisecond // the lower bound for a check, which may come before any call
)

var errNotAsked = errors.New("view: this is no time for a question")

// basis says what a finding rests on.
type basis uint8

const (
	unasked    basis = iota // on nothing, since a question would disturb the open transaction
	unanswered              // on nothing, since the server has not told
	unshared                // on what only this connection is known to see
	shared                  // on what holds for all connections
)

// consult fills in what the catalog says of a statement's names. Unless it may ask, it goes by what is known already.
func (v *View) consult(ctx context.Context, s *Statement, mayAsk bool) (_ basis, err error) {
	ask := v.asker(ctx) // its time runs from now, so a distant server's answer about the path may use it up
	path := v.knownPath(s.version)
	if path == nil && !mayAsk {
		return unasked, nil
	}
	if path == nil {
		path, err = v.askPath(ctx, s.version)
		if err != nil {
			return unanswered, v.ifFatal(ctx, err)
		}
	}
	s.path = path.text
	known := s.version.Known.catalog
	question := catalog.Case{Uses: s.Uses, Path: path.Path, ReadOnly: v.schema.options.ReadOnly}
	if !v.alone(path) && s.judgeBy(known, question) {
		return shared, nil
	}
	if !mayAsk {
		return unasked, nil
	}
	if err := v.beforeAsking(ctx); err != nil {
		return unanswered, err
	}
	basis := shared
	if !v.link.Idle() || path.Temporary != "" {
		basis = unshared
		known = v.unsharedCatalog(s.version)
	}
	err = known.Learn(ask, question)
	if s.judgeBy(known, question) {
		return basis, nil
	}
	if !v.alone(path) {
		v.schema.learnLater(statementKey{path.text, s.SQL}, question)
	}
	return unanswered, v.ifFatal(ctx, err)
}

// judgeBy fills in what a catalog says of the statement, if it knows enough.
func (s *Statement) judgeBy(known *catalog.Catalog, question catalog.Case) bool {
	found, complete := known.Judge(question)
	if complete {
		s.Found = found
	}
	return complete
}

func (v *View) unsharedCatalog(of *version) *catalog.Catalog {
	if v.unshared == nil || v.unsharedOf != of {
		parent := of.Known.catalog
		if v.changes.Altered() {
			parent = nil
		}
		v.unshared = catalog.New(parent)
		v.unsharedOf = of
	}
	return v.unshared
}

// budget returns the time that a call can spare for questions.
func budget(ctx context.Context) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return min(time.Until(deadline)/4, longestQuestion)
	}
	return longestQuestion
}

// asker returns a way to ask questions until the call's budget for them is spent.
func (v *View) asker(ctx context.Context) catalog.Asker {
	until := time.Now().Add(budget(ctx))
	return func(queries []link.Step) ([]*pgconn.Result, error) {
		limit := time.Until(until)
		if limit < shortestQuestion {
			return nil, errNotAsked
		}
		return v.ask(ctx, link.Question{Queries: queries, Limit: limit})
	}
}

func (v *View) ask(ctx context.Context, question link.Question) ([]*pgconn.Result, error) {
	if v.schema.inline.engaged() {
		return nil, errNotAsked
	}
	if err := v.beforeAsking(ctx); err != nil {
		return nil, err
	}
	results, err := v.link.Ask(ctx, question)
	if ctx.Err() == nil {
		v.schema.noteAnswer(&v.schema.inline, err)
	}
	return results, err
}

// beforeAsking sends what is pending of a transaction that has begun, so that a question has its settings.
func (v *View) beforeAsking(ctx context.Context) error {
	if err := v.link.EnsureAlive(ctx); err != nil || v.link.Unbegun() {
		return err
	}
	return v.link.Flush(ctx)
}

// ifFatal returns a question's error if the holder's call could not succeed either, and otherwise nil.
func (v *View) ifFatal(ctx context.Context, err error) error {
	if err != errNotAsked && (ctx.Err() != nil || v.link.Pg.IsClosed() || v.link.Failed()) {
		return err
	}
	return nil
}

// KeepUp comes before each call. It shares what the holder's transactions have learnt, and sees to it that the schema is checked for
// other processes' changes. It fails only if the connection is lost or ctx has ended.
func (v *View) KeepUp(ctx context.Context) (err error) {
	trust, inTx := v.schema.Trust(), v.link.InTx()
	if !inTx && v.unshared != nil && v.path().Temporary == "" {
		err = v.share(ctx)
	}
	// With steady traffic the upkeep is early enough. After a pause, a short check here spares this call the safe way.
	if !inTx && trust >= schema.Doubted && err == nil {
		err = v.check(ctx)
		trust = v.schema.Trust()
	}
	if trust != schema.Fresh {
		v.schema.startUpkeep()
	}
	// A transaction that is open goes on with the schema that it began with.
	v.trusted = trust < schema.Doubted || trust == schema.Doubted && inTx
	return err
}

// share hands what the holder has learnt apart to the other connections, if it is still true outside any transaction.
// If it is not, statements may have been prepared on the strength of it.
func (v *View) share(ctx context.Context) error {
	if budget(ctx) < shortestCheck {
		return nil // Tidy will do it
	}
	learnt := v.unshared
	v.unshared = nil
	if v.unsharedOf != v.schema.Current() {
		return nil
	}
	learnt = learnt.Lasting()
	check := learnt.Check()
	if err := check.Finish(v.asker(ctx)); err != nil {
		return v.ifFatal(ctx, err)
	}
	if check.Changed {
		v.schema.Advance()
	} else {
		v.unsharedOf.Known.catalog.Adopt(learnt)
	}
	return nil
}

// check looks for changes to the schema, if that takes only a moment and the call can spare it.
func (v *View) check(ctx context.Context) error {
	began := v.schema.Now()
	known := v.schema.Current().Known.catalog
	if known.Len() > 0 && (!known.Small() || budget(ctx) < shortestCheck) {
		return nil
	}
	check := known.Check()
	if err := check.Finish(v.asker(ctx)); err != nil {
		return v.ifFatal(ctx, err)
	}
	v.schema.checked(check, began)
	return nil
}
