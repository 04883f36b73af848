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
	"github.com/dblease/dblease/lease/internal/core"
)

// The keys of PostgreSQL's advisory locks for the scripts and for the indexes. The first spells "dblease".
const scriptLock, indexLock int64 = 0x64626c65617365, 0x64626c65617366

// tables is where the job tables are.
type tables struct {
	db       *lease.DB
	postgres bool
	schema   string // with its dot, or ""
}

// migrate brings the tables to the current format. Processes take turns at it.
func migrate(ctx context.Context, db *lease.DB) (*tables, error) {
	const lockNotAvailable, inTransaction = "55P03", "25001"
	t := &tables{db: db, postgres: db.Info().Backend == dburl.Postgres}
	ctx = lease.Primary(ctx)
	err := t.upgrade(ctx)
	for dberrors.Code(err) == lockNotAvailable && pause(ctx, time.Second) == nil {
		db.Logger().Warn("dblease: the upgrade of the job tables waits for another transaction to end")
		err = t.upgrade(ctx)
	}
	if dberrors.Code(err) == inTransaction {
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
	_, err := t.db.ExecContext(ctx, strings.ReplaceAll(script, "{schema}", t.schema))
	if dberrors.Code(err) == notAllowed {
		return fmt.Errorf("this role may not create or upgrade them; run `dblease jobs upgrade` once as a role that owns them: %w", err)
	}
	return err
}

// format returns the format of tables that exist.
func (t *tables) format(ctx context.Context) (format int, err error) {
	err = t.db.GetContext(ctx, &format, strings.ReplaceAll(readFormat, "{schema}", t.schema))
	if dberrors.Code(err) == notAllowed {
		return 0, fmt.Errorf("this role lacks a grant; it needs SELECT on dblease_jobs_format: %w", err)
	}
	return format, err
}

func (t *tables) runScripts(ctx context.Context) error {
	exists, err := t.locate(ctx)
	if err != nil {
		return err
	}
	all, format := migrations(t.postgres), 0
	if exists {
		format, err = t.format(ctx)
	}
	if format < 0 || format > len(all) {
		return fmt.Errorf("they have format version %d, and this release knows only up to %d; upgrade dblease", format, len(all))
	}
	if err != nil || format == len(all) {
		return err
	}
	scripts := all[format:]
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
	var usable bool
	err = t.db.QueryRowContext(ctx, findSchema).Scan(&t.schema, &exists, &usable)
	if err == nil && !usable {
		return false, errors.New("this role has no schema for them; it needs USAGE on a schema in its search_path")
	}
	return exists, err
}

// findSchema gives the tables' schema with its dot, whether they exist, and whether there is such a schema.
const findSchema = `
SELECT coalesce(quote_ident(coalesce(found, current_schema())) || '.', ''), found IS NOT NULL, current_schema() IS NOT NULL
FROM (SELECT (
	SELECT schemaname FROM pg_catalog.pg_tables
	WHERE tablename = 'dblease_jobs_format' AND schemaname = ANY (current_schemas(false))
	ORDER BY array_position(current_schemas(false), schemaname) LIMIT 1) AS found) AS t`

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
	return t.db.Run(ctx, core.JobRunner, func(ctx context.Context) error {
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
