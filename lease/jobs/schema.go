package jobs

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/lease"
)

// migrations returns the scripts that make the tables. The format is the number of them that have run, so a released script
// never changes. The column revision records it. The column version is the oldest format whose releases can still use the
// tables, and a release refuses a version above its own format.
//
// Times are milliseconds since 1970 on the database's clock. A job may be claimed once its due time has passed. A claim
// moves due to the claim's own end, so taking over from a dead process is just another claim. It also sets was_due, which is
// therefore null only until the job first starts. A failed job has no due time, and a finished one is deleted.
func migrations() []string {
	return []string{`
CREATE TABLE {schema}dblease_jobs_format (version INTEGER NOT NULL);
INSERT INTO {schema}dblease_jobs_format VALUES (1);
CREATE TABLE {schema}dblease_jobs (
	id           {serial},
	kind         TEXT NOT NULL,
	args         TEXT NOT NULL,
	attempts     INTEGER NOT NULL DEFAULT 0,
	max_attempts INTEGER NOT NULL,
	due          BIGINT,
	was_due      BIGINT,
	claim        TEXT,
	error        TEXT NOT NULL DEFAULT ''
);
CREATE INDEX dblease_jobs_due ON dblease_jobs (kind, due, id);
CREATE INDEX dblease_jobs_failed ON dblease_jobs (id) WHERE due IS NULL;
CREATE TABLE {schema}dblease_jobs_windows (schedule TEXT PRIMARY KEY, started BIGINT NOT NULL)`, `
ALTER TABLE {schema}dblease_jobs ADD priority BIGINT NOT NULL DEFAULT 0;
ALTER TABLE {schema}dblease_jobs ADD unique_key TEXT;
ALTER TABLE {schema}dblease_jobs ADD carried TEXT NOT NULL DEFAULT '';
ALTER TABLE {schema}dblease_jobs_format ADD revision INTEGER NOT NULL DEFAULT 2`,
	}
}

// holdsKey is true of a job that keeps duplicates out.
const holdsKey = "unique_key IS NOT NULL AND was_due IS NULL"

// index is one of those that are built apart from the scripts, since a large table must stay in use meanwhile.
type index struct{ sort, name, columns string }

// The expression due + 0 keeps a planner from answering a claim with dblease_jobs_due, which ignores priorities.
func indexes() []index {
	return []index{
		{"INDEX", "dblease_jobs_rank", "(kind, priority, (due + 0), id)"},
		{"UNIQUE INDEX", "dblease_jobs_unique", "(unique_key) WHERE " + holdsKey},
	}
}

func (i index) create(how string) string {
	return fmt.Sprintf("CREATE %s %s %s ON {schema}dblease_jobs %s", i.sort, how, i.name, i.columns)
}

// The keys of PostgreSQL's advisory locks for the scripts and for the indexes. The first spells "dblease".
const scriptLock, indexLock int64 = 0x64626c65617365, 0x64626c65617366

// tables is where the job tables are.
type tables struct {
	db       *lease.DB
	postgres bool
	schema   string // with its dot, or ""
	words    *strings.Replacer
}

// migrate brings the tables to the current format. Processes take turns at it.
func migrate(ctx context.Context, db *lease.DB) (*tables, error) {
	const lockNotAvailable, notAllowed, inTransaction = "55P03", "42501", "25001"
	t := &tables{db: db, postgres: db.Info().Backend == dburl.Postgres}
	ctx = lease.Primary(ctx)
	err := t.upgrade(ctx)
	for dberrors.Code(err) == lockNotAvailable && pause(ctx, time.Second) == nil {
		db.Logger().Warn("dblease: the upgrade of the job tables waits for another transaction to end")
		err = t.upgrade(ctx)
	}
	if dberrors.Code(err) == notAllowed {
		return nil, fmt.Errorf("dblease: this role may not read, create or upgrade the job tables; run "+
			"`dblease jobs upgrade` once as a role that owns them: %w", err)
	} else if dberrors.Code(err) == inTransaction {
		return nil, fmt.Errorf("dblease: the job tables' indexes cannot be built in a transaction, or with settings from "+
			"WithSettings; use a context with neither, or run `dblease jobs upgrade` once: %w", err)
	} else if err != nil {
		return nil, fmt.Errorf("dblease: cannot use the job tables: %w", err)
	}
	return t, nil
}

// upgrade does what is left to do, so it is safe to repeat.
func (t *tables) upgrade(ctx context.Context) error {
	// A stricter level would hide what the process before has committed.
	if err := t.db.InTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted}, t.runScripts); err != nil || !t.postgres {
		return err
	}
	return t.awaitIndexes(ctx)
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err()
}

func (t *tables) exec(ctx context.Context, script string) error {
	_, err := t.db.ExecContext(ctx, t.words.Replace(script))
	return err
}

func (t *tables) runScripts(ctx context.Context) error {
	exists, err := t.locate(ctx)
	if err != nil {
		return err
	}
	t.words = dialect(t.postgres, t.schema)
	all, format := migrations(), struct{ Version, Revision int }{}
	if exists { // format 1 has no column revision, so there the name means the outer one
		err = t.db.QueryRowContext(ctx, t.words.Replace(`SELECT (SELECT version FROM {schema}dblease_jobs_format),
			(SELECT revision FROM {schema}dblease_jobs_format) FROM (SELECT 1 AS revision) AS first`)).Scan(&format.Version, &format.Revision)
	}
	if format.Version > len(all) || min(format.Version, format.Revision) < 0 {
		return fmt.Errorf("they have format version %d, and this release knows only up to %d; upgrade dblease", format.Version, len(all))
	}
	if err != nil || format.Revision >= len(all) {
		return err
	}
	scripts := all[format.Revision:]
	if t.postgres { // everyone else waits behind a statement that waits for the table
		scripts = append([]string{"SET LOCAL lock_timeout = '500ms'"}, scripts...)
	}
	if !t.postgres || !exists {
		for _, i := range indexes() {
			scripts = append(scripts, i.create("IF NOT EXISTS"))
		}
	}
	return t.exec(ctx, strings.Join(scripts, ";\n"))
}

// locate finds the tables, or where they will go. Statements name that schema, since Enqueue may run under a tenant's
// search path.
func (t *tables) locate(ctx context.Context) (exists bool, err error) {
	if !t.postgres {
		err = t.db.GetContext(ctx, &exists, "SELECT count(*) FROM sqlite_schema WHERE name = 'dblease_jobs_format'")
		return exists, err
	}
	if _, err := t.db.ExecContext(ctx, "SELECT pg_advisory_xact_lock($1)", scriptLock); err != nil {
		return false, err
	}
	err = t.db.QueryRowContext(ctx, `SELECT coalesce(quote_ident(coalesce(found, current_schema())) || '.', ''), found IS NOT NULL
		FROM (SELECT (SELECT schemaname FROM pg_catalog.pg_tables WHERE tablename = 'dblease_jobs_format'
			AND schemaname = ANY (current_schemas(false))
			ORDER BY array_position(current_schemas(false), schemaname) LIMIT 1) AS found) AS t`).Scan(&t.schema, &exists)
	return exists, err
}

// awaitIndexes builds the indexes that are missing or invalid, or waits for the process that is building them. It polls for
// the lock, since a concurrent build waits for every running statement, and so would deadlock with one that waits for it.
func (t *tables) awaitIndexes(ctx context.Context) error {
	for {
		if missing, err := t.missingIndexes(ctx); err != nil || len(missing) == 0 {
			return err
		}
		if err := errors.Join(t.tryToBuild(ctx), pause(ctx, 50*time.Millisecond)); err != nil {
			return err
		}
	}
}

func (t *tables) missingIndexes(ctx context.Context) (missing []index, err error) {
	for _, i := range indexes() {
		var valid bool
		const query = "SELECT EXISTS (SELECT FROM pg_catalog.pg_index WHERE indexrelid = pg_catalog.to_regclass($1) AND indisvalid)"
		if err := t.db.GetContext(ctx, &valid, query, t.schema+i.name); err != nil {
			return nil, err
		} else if !valid {
			missing = append(missing, i)
		}
	}
	return missing, nil
}

// tryToBuild builds the indexes, unless another process has the lock.
func (t *tables) tryToBuild(ctx context.Context) error {
	var locked bool
	if t.db.Info().Config.TransactionPooling { // only a transaction can hold a lock, and the build needs another connection
		return t.db.InTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted}, func(tx context.Context) error {
			if err := t.db.GetContext(tx, &locked, "SELECT pg_try_advisory_xact_lock($1)", indexLock); !locked {
				return err
			}
			if err := t.exec(tx, "SET LOCAL idle_in_transaction_session_timeout = 0"); err != nil { // this also ends its snapshot
				return err
			}
			apart, cancel := context.WithCancel(lease.Detach(ctx))
			defer cancel()
			defer context.AfterFunc(ctx, cancel)()
			return t.build(apart)
		})
	}
	return t.db.Run(ctx, ownName, func(ctx context.Context) error {
		if err := t.db.GetContext(ctx, &locked, "SELECT pg_try_advisory_lock($1)", indexLock); !locked {
			return err
		}
		return errors.Join(t.build(ctx), t.exec(context.WithoutCancel(ctx), fmt.Sprintf("SELECT pg_advisory_unlock(%d)", indexLock)))
	})
}

func (t *tables) build(ctx context.Context) error {
	missing, err := t.missingIndexes(ctx)
	for _, i := range missing {
		err = t.exec(ctx, "DROP INDEX CONCURRENTLY IF EXISTS {schema}"+i.name)
		if err == nil {
			err = t.exec(ctx, i.create("CONCURRENTLY"))
		}
		if err != nil {
			break
		}
	}
	return err
}
