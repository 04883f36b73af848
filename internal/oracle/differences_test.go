package oracle

import (
	"context"
	"database/sql"
	"slices"
	"strings"

	dberrors "github.com/dblease/dblease/errors"
)

// difference is a way in which dblease may differ from the oracle.
type difference struct {
	page, manual string // the page in docs, and its words that allow it

	// If dblease may refuse a call, refuses says whether this is such a call, and whether it has been refused. The oracle then
	// leaves it out. With always, the call must fail.
	refuses func(*event) (applies, refused bool)
	always  bool
	then    func(*event) // if set, it follows a refusal

	// Otherwise excuses comes after both have made the call, and changes the outcomes or the oracle to agree.
	excuses func(*event)
}

func (d difference) follow(e *event) {
	if d.then != nil {
		d.then(e)
	}
}

// differences is the whole list of what the manual allows.
func differences() []difference {
	return []difference{{
		page: "operations.md", manual: "The context's error, and the statement stops.",
		always:  true,
		refuses: func(e *event) (bool, bool) { return e.Mishap == "cancelled", e.failsWith(context.Canceled) },
	}, {
		page: "transactions.md", manual: "So do the remaining statements of a transaction that the database has rolled back by itself",
		refuses: func(e *event) (bool, bool) {
			over := e.lost || e.depth > 0 && !e.wasInTx
			endsIt := e.lost && e.has("rollback") && len(e.SQL) == 1 && !e.inRaw()
			return over && !endsIt, e.got.err != nil
		},
		always: true,
		then: func(e *event) {
			if e.depth == 0 && e.has("end") && len(e.SQL) == 1 && !e.inRaw() && e.failsWith(sql.ErrTxDone) {
				e.session.lost = false
			}
		},
	}, {
		page: "transactions.md", manual: "If SQLite has rolled it back, your own `ROLLBACK` still succeeds.",
		excuses: func(e *event) {
			if e.lost && e.got.ran() { // the ROLLBACK that ends it
				e.session.lost, e.want = false, e.got
			}
		},
	}, {
		page: "tenants.md", manual: "A statement in it whose context gives other settings fails with `ErrLeaseOccupied`.",
		always: true,
		refuses: func(e *event) (bool, bool) {
			return e.wasInTx && e.tenant != "" && e.tenant != e.session.tenant && e.Do != "commit", e.failsWith(dberrors.ErrLeaseOccupied)
		},
	}, {
		page: "tenants.md", manual: "once the lease has other [connection state](leases.md#connection-state), so there the statement fails",
		always:  true,
		refuses: func(e *event) (bool, bool) { return e.keyRefused(), e.failsWith(dberrors.ErrLeaseOccupied) },
	}, {
		page: "tenants.md", manual: "Some statements cannot run inside one transaction, so they are refused if their context has settings.",
		refuses: func(e *event) (bool, bool) {
			carried := e.session.tenant != "" && !e.run.setsUpSessions()
			goesOn := e.has("end") && e.position("end") < len(e.SQL)-1
			return carried && (goesOn || e.has("alone") && !e.wasInTx), e.says("after ending a transaction") || e.has("alone") && e.got.err != nil
		},
	}, {
		page: "transactions.md", manual: "a statement on the outer context fails with `ErrLeaseOccupied` instead of giving a different answer",
		refuses: func(e *event) (bool, bool) {
			needsOwn := e.beside != nil && (e.beside.hasState || e.inRaw() || e.has("state", "begin", "savepoint"))
			return needsOwn, e.failsWith(dberrors.ErrLeaseOccupied)
		},
	}, {
		page: "transactions.md", manual: "`InTx` and `BeginTx` fail with `ErrLeaseOccupied` while a transaction from a `BEGIN` statement is open",
		always: true,
		refuses: func(e *event) (bool, bool) {
			return len(e.SQL) == 0 && e.depth == 0 && e.wasInTx, e.failsWith(dberrors.ErrLeaseOccupied)
		},
	}, {
		page: "leases.md", manual: "So a statement that does nothing but set state fails with `ErrNoLease`",
		refuses: func(e *event) (bool, bool) {
			return e.fleeting() && e.has("state", "begin", "savepoint"), e.says("it only sets connection state")
		},
	}, {
		page: "leases.md", manual: "A call that leaves a transaction open fails in the same way, and is rolled back.",
		excuses: func(e *event) {
			if e.fleeting() && len(e.SQL) > 0 && e.want.ran() && e.session.inTx() {
				e.got = outcome{err: e.got.err}
				e.want = outcome{err: dberrors.ErrNoLease}
			}
		},
	}, {
		page: "operations.md", manual: "`OnConnect` is refused, and so are statements that set [connection state]",
		always: true,
		refuses: func(e *event) (bool, bool) {
			return e.run.Lane == "pgbouncer" && e.has("state"), e.says("TransactionPooling")
		},
	}, {
		page: "leases.md", manual: "fail unless the lease still has the connection on which it last wrote",
		refuses: func(e *event) (bool, bool) {
			return e.has("last") && (!e.session.wrote || e.wroteOuter || e.moved()), e.says("asks about that write")
		},
	}, {
		page: "leases.md", manual: "They never show an earlier lease's value, and nor does `LastInsertId`.",
		excuses: func(e *event) { // on a second connection, the lease's own earlier values are gone too
			if !e.moved() && !e.session.strayCounts {
				return
			}
			if e.got.lastID == 0 {
				e.want.lastID = 0
			}
			if e.run.Lane == "sqlite" && e.got.tag == "0" && (!e.has("write") || e.has("alone", "ddl")) {
				e.want.tag = e.got.tag
			}
			if e.has("last") && (dberrors.Code(e.got.err) == "55000" || isZero(e.got)) {
				e.run.adrift = true
			}
		},
	}, {
		page: "leases.md", manual: "Such a write needs no lease, and does not keep the connection from [going back early]",
		excuses: func(e *event) {
			if e.has("who") && e.moved() && e.got.err == nil && e.want.err == nil {
				e.want = e.got
			}
		},
	}, {
		page: "transactions.md", manual: "If a script or a batch fails between its own `BEGIN` and `COMMIT`, dblease rolls that transaction back",
		excuses: func(e *event) {
			if !e.want.ran() && !e.wasInTx && e.has("begin") && (e.has("end") || e.inRaw()) {
				e.session.rollBack(0)
				e.session.undone = true
			}
		},
	}, {
		page: "transactions.md", manual: "A `ROLLBACK` that you send next succeeds.",
		excuses: func(e *event) {
			if e.undone && e.has("rollback") && e.run.Lane == "sqlite" && e.got.ran() {
				e.want = e.got
			}
		},
	}, {
		page: "errors.md", manual: "Some of your code can run in the middle of a statement",
		refuses: func(e *event) (bool, bool) { return e.Mishap == "tracer panics", e.says(onPurpose) },
	}, {
		page: "errors.md", manual: "If it panics, dblease frees the connection and its locks.",
		excuses: func(e *event) {
			if !e.says(onPurpose) {
				return
			}
			if e.Mishap == "Valuer panics" && dberrors.Code(e.want.err) != "" && e.wasInTx {
				e.run.adrift = true // the server failed the oracle's transaction before it needed the argument
			}
			if e.inRaw() && e.run.Lane == "sqlite" { // that closes the connection, on which Raw may have set state
				e.session.close()
				e.run.cutShort = true
			}
			e.want = e.got
		},
	}, {
		page: "leases.md", manual: "dblease closes any rows that you left open",
		excuses: func(e *event) {
			if e.got.partial && len(e.want.rows) > 0 {
				e.want = outcome{columns: e.want.columns, rows: e.want.rows[:1]}
			}
		},
	}, {
		page: "operations.md", manual: "But within 2 s of another process's change, a statement in a transaction may fail.",
		excuses: func(e *event) {
			if code := dberrors.Code(e.got.err); e.run.migrated && (code == "0A000" || code == "08P01") && (e.wasInTx || e.Do == "batch.BeginTx") {
				e.run.adrift = true
			}
		},
	}, {
		page: "transactions.md", manual: "every later statement fails, with 25P02 unless something else is found wrong with it first",
		excuses: func(e *event) {
			if dberrors.Code(e.want.err) == "25P02" && e.wasInTx && e.got.err != nil && len(e.got.parts) <= 1 && !e.says("panicked") {
				e.want = e.got
			}
			badArguments := e.want.err != nil && dberrors.Code(e.want.err) == ""
			if e.has("name") && badArguments && dberrors.Code(e.got.err) == "25P02" { // pgx has no need to prepare it first
				e.want = e.got
			}
		},
	}, {
		page: "pgx.md", manual: "A batch whose arguments cannot be encoded runs none of its statements",
		refuses: func(e *event) (bool, bool) {
			misfit := strings.HasPrefix(e.Do, "batch") && e.has("misfit")
			e.run.onlyPrepared = e.run.onlyPrepared || misfit && e.wasInTx
			return misfit, e.says("cannot encode") || e.says(" arguments, got ")
		},
	}, {
		page: "pgx.md", manual: "a batch's new statements are prepared before any of it runs, and that takes a transaction's snapshot",
		excuses: func(e *event) {
			if e.run.onlyPrepared && e.wasInTx && dberrors.Code(e.got.err) == "25001" && e.want.err == nil {
				e.run.adrift = true
			}
		},
	}, {
		page: "pgx.md", manual: "So a queued `SET TRANSACTION ISOLATION LEVEL` may fail with 25001.",
		excuses: func(e *event) { // the oracle keeps no statements, so all of its are new
			if e.Do == "batch" && dberrors.Code(e.want.err) == "25001" && dberrors.Code(e.got.err) != "25001" && !e.has("alone") {
				e.run.adrift = true
			}
			inSetUpsTx := e.run.Lane == "pgbouncer" && e.run.Tenancy == "setup" && e.tenant != ""
			setsLevel := len(e.SQL) > 1 && strings.Contains(e.SQL[0].Text, "SET TRANSACTION ISOLATION LEVEL")
			if e.Do == "batch" && inSetUpsTx && setsLevel && dberrors.Code(e.got.err) == "25001" {
				e.run.adrift = true
			}
		},
	}, {
		page: "pgx.md", manual: "If its commit fails, the first result already gives that error.",
		excuses: func(e *event) {
			// The simple protocol reports a commit's failure, here always of a deferred foreign key, as the last query's.
			asLast := e.run.Mode == "simple_protocol" && dberrors.Code(e.want.err) == "23503"
			if len(e.got.parts) == 1 && e.got.err != nil && (asLast || !slices.ContainsFunc(e.want.parts, failed)) {
				e.got.parts, e.want.parts = nil, nil
			}
		},
	}, {
		page: "leases.md", manual: "so you know that the write succeeded before you see its first row",
		excuses: func(e *event) {
			if e.got.err != nil && e.want.err != nil && len(e.got.rows) == 0 && e.has("write") {
				e.got.early, e.want.early, e.want.rows, e.want.tag = false, false, nil, e.got.tag
			}
		},
	}, {
		page: "leases.md", manual: "`LISTEN` is refused there",
		refuses: func(e *event) (bool, bool) {
			deaf := e.run.Lane == "pgbouncer" || e.session.tenant != "" && !e.run.setsUpSessions()
			return e.inRaw() && deaf, e.says("would hear nothing")
		},
	}, {
		page: "tenants.md", manual: "a `SAVEPOINT` in a script, a batch or `Raw` needs no `BEGIN` before it",
		excuses: func(e *event) {
			if e.has("savepoint") && e.tenant != "" && dberrors.Code(e.want.err) == "25P01" {
				e.want = e.got
			}
		},
	}}
}

func failed(o outcome) bool { return o.err != nil }

func isZero(o outcome) bool {
	return len(o.parts) > 0 || len(o.rows) == 1 && slices.Contains([]string{"0", "[{0 true}]"}, o.rows[0])
}
