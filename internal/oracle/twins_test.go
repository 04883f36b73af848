package oracle

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/jmoiron/sqlx"
	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
	"github.com/dblease/dblease/reqcache"
)

// twins is the two databases of a lane. In each pair the first is dblease's, and the second the oracle's.
type twins struct {
	addresses [2]string // URLs, or the paths of files
	admins    [2]*sqlx.DB
	roles     *strings.Replacer
	front     string // the URL that dblease is given
	replicas  []string
	altered   bool   // the last program may have changed the schema
	file      []byte // with which both SQLite databases start
}

func newTwins(t *testing.T, lane string) *twins {
	w := &twins{altered: true, roles: strings.NewReplacer()}
	if lane == "sqlite" {
		w.addresses = [2]string{filepath.Join(t.TempDir(), "ours.db"), filepath.Join(t.TempDir(), "plain.db")}
		first := sqlx.MustOpen("sqlite", w.addresses[0]+"?_pragma=journal_mode(wal)")
		first.MustExec(sqliteSchema, storedTime())
		require.NoError(t, first.Close())
		w.file, w.front = must(os.ReadFile(w.addresses[0])), w.addresses[0]
		return w
	}
	server := testdb.ServerURL(t)
	var standby *testdb.Server
	if lane == "replica" {
		primary := testdb.Own(t)
		server, standby = primary.URL(), testdb.StandbyOf(t, primary)
	}
	a, b, app := testdb.RoleOn(t, server), testdb.RoleOn(t, server), testdb.RoleOn(t, server)
	w.roles = strings.NewReplacer("<a>", a, "<b>", b, "<app>", app)
	for i := range w.addresses {
		w.addresses[i] = testdb.DatabaseOn(t, server)
		name := must(url.Parse(w.addresses[i])).Path[1:]
		// A call on a second connection may wait for the first's lock. Both must then fail alike, and soon.
		testdb.Admin(t, server, "ALTER DATABASE "+name+" SET lock_timeout = '250ms'", "ALTER DATABASE "+name+" SET timezone = 'UTC'")
		w.admins[i] = sqlx.MustOpen("pgx", w.addresses[i]+"&default_query_exec_mode=exec&application_name=admin&lock_timeout=10s")
		t.Cleanup(func() { require.NoError(t, w.admins[i].Close()) })
	}
	w.front = w.addresses[0]
	switch lane {
	case "pgbouncer":
		w.front = testdb.Bouncer(t, w.addresses[0], "transaction", 3) + "&pgbouncer=true"
	case "replica":
		replica := must(url.Parse(w.front))
		replica.Host = standby.Addr
		w.replicas = []string{replica.String()}
	}
	return w
}

// open brings both databases to their start, and opens dblease and the oracle on them.
func (r *run) open() (closeAll func()) {
	cfg := pool.Config{URL: r.front, Size: 1 + r.Spares, Timeout: 3 * time.Second, BusyTimeout: 3 * time.Second}
	if r.ReclaimIdle {
		cfg.ReclaimIdle = time.Microsecond
	}
	opts := []lease.Option{lease.WithLogger(slog.New(slog.DiscardHandler)), lease.WithCache(reqcache.Config{MaxAge: time.Hour})}
	opts = append(opts, lease.WithObserver(func(ctx context.Context, _ lease.Event) { panicIf(ctx, "observer panics") }))
	if r.Tenancy == "setup" {
		opts = append(opts, lease.WithSetup(func(ctx context.Context) (string, error) { return tenantOf(ctx), nil }, r.setUp))
	} else if r.Tenancy != "" {
		opts = append(opts, lease.WithSettings(func(ctx context.Context) (map[string]string, error) { return r.settings(tenantOf(ctx)), nil }))
	}
	if r.Lane == "sqlite" {
		r.openSQLite(cfg, opts)
	} else {
		r.openPostgres(cfg, opts)
	}
	r.plain.SetMaxIdleConns(0)
	return func() {
		if err := r.db.Close(); err != nil {
			r.find("Close", "%v", err)
			r.killConnections(context.Background())
		}
		_ = r.plain.Close()
		if r.Lane == "sqlite" {
			_ = cmp.Or(r.admins[0].Close(), r.admins[1].Close())
		}
	}
}

func (r *run) openSQLite(cfg pool.Config, opts []lease.Option) {
	const params = "?_pragma=foreign_keys(1)&_pragma=busy_timeout(3000)&_pragma=synchronous(off)"
	for i, path := range r.addresses {
		for _, suffix := range []string{"", "-wal", "-shm"} {
			_ = os.Remove(path + suffix) // some are not there
		}
		check(os.WriteFile(path, r.file, 0o600))
		r.admins[i] = sqlx.MustOpen("sqlite", path+params)
	}
	r.db, r.plain = must(dblease.Open(r.ctx, cfg, opts...)), sqlx.MustOpen("sqlite", r.addresses[1]+params)
}

func (r *run) openPostgres(cfg pool.Config, opts []lease.Option) {
	for _, admin := range r.admins {
		if r.altered {
			must(admin.ExecContext(r.ctx, r.roles.Replace(postgresSchema)))
		}
		must(admin.ExecContext(r.ctx, postgresRows))
	}
	r.altered = r.anyHas("ddl")
	params := ""
	if r.Role {
		params = r.roles.Replace("&role=<app>")
	}
	plain := must(pgx.ParseConfig(r.addresses[1] + params + "&default_query_exec_mode=" + withoutCache(r.Mode)))
	r.plain = sqlx.NewDb(stdlib.OpenDB(*plain, stdlib.OptionAfterConnect(r.prepareNames)), "pgx")
	if r.Mode != "" {
		params += "&default_query_exec_mode=" + r.Mode
	}
	cfg.URL += params
	for _, replica := range r.replicas {
		cfg.Replicas = append(cfg.Replicas, replica+params)
	}
	r.db = lease.New(must(postgres.Open(r.ctx, cfg, postgres.Configure(func(c *pgxpool.Config) {
		if anyStep(r.Steps, func(s step) bool { return strings.HasPrefix(s.Mishap, "tracer") }) {
			c.ConnConfig.Tracer = panickyTracer{}
		}
		if r.anyHas("name") {
			c.AfterConnect = r.prepareNames
		}
	}))), opts...)
	r.await("the replica has caught up", func() bool { return len(r.replicas) == 0 || r.db.Replicas()[0].Problem == "" })
}

func (r *run) prepareNames(ctx context.Context, conn *pgx.Conn) error {
	for name, query := range preparedNames() {
		if !r.anyHas("name") {
			break
		}
		if _, err := conn.Prepare(ctx, name, query); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) await(what string, condition func() bool) {
	for !condition() {
		select {
		case <-r.ctx.Done():
			check(fmt.Errorf("gave up waiting until %s", what))
		case <-time.After(time.Millisecond):
		}
	}
}

const ourSessions = " FROM pg_stat_activity WHERE datname = current_database() AND application_name <> 'admin' AND backend_type = 'client backend'"

// killConnections returns once dblease's connections are gone.
func (r *run) killConnections(ctx context.Context) {
	for left := 1; left > 0 && r.Lane != "sqlite"; time.Sleep(2 * time.Millisecond) {
		check(r.admins[0].GetContext(ctx, &left, "SELECT count(pg_terminate_backend(pid))"+ourSessions))
	}
}

type tenantKey struct{}

func tenantOf(ctx context.Context) string {
	tenant, _ := ctx.Value(tenantKey{}).(string)
	return tenant
}

// settings returns those that make a tenant on PostgreSQL.
func (r *run) settings(tenant string) map[string]string {
	switch {
	case tenant == "":
		return nil
	case r.Tenancy == "role":
		return map[string]string{"role": r.roles.Replace("<" + tenant + ">")}
	case r.Tenancy == "path":
		return map[string]string{"search_path": tenant + ", public"}
	}
	return map[string]string{"role": r.roles.Replace("<app>"), "app.tenant": tenant}
}

// setsUpSessions reports whether a tenant is set up once for a connection, and not for each statement or transaction.
func (r *run) setsUpSessions() bool { return r.Tenancy == "setup" && r.Lane != "pgbouncer" }

func (r *run) setUp(ctx context.Context, conn sqlx.ExecerContext, tenant string) (err error) {
	if r.Lane == "sqlite" {
		_, err = conn.ExecContext(ctx, "CREATE TEMP VIEW me AS SELECT '"+tenant+"' AS tenant")
		return err
	}
	scope := "SESSION"
	if r.Lane == "pgbouncer" {
		scope = "LOCAL"
	}
	_, err = conn.ExecContext(ctx, r.roles.Replace(fmt.Sprintf("SET %s ROLE <app>; SET %[1]s app.tenant = '%s'", scope, tenant)))
	return err
}

// contents returns all that a database has committed.
func (r *run) contents(admin *sqlx.DB) string {
	list := `SELECT format('%I.%I', schemaname, tablename) FROM pg_tables WHERE schemaname IN ('public', 'a', 'b') ORDER BY 1`
	if r.Lane == "sqlite" {
		list = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'search_%' UNION SELECT 'pragma_user_version' ORDER BY 1"
	}
	var tables, all []string
	check(admin.SelectContext(r.ctx, &tables, list))
	for _, table := range tables {
		o := call{}.readSQL(admin.QueryContext(r.ctx, "SELECT * FROM "+table))
		check(o.err)
		slices.Sort(o.rows)
		all = append(all, fmt.Sprint(table, o.columns, o.rows))
	}
	return strings.Join(all, "\n")
}

const (
	sqliteState   = `SELECT cache_size || ' ' || (SELECT count(*) FROM sqlite_temp_schema) || ' ' || (SELECT count(*) FROM pragma_database_list WHERE seq > 1) FROM pragma_cache_size`
	postgresState = `SELECT concat_ws(' ', current_user, current_setting('search_path'), current_setting('timezone'), current_setting('work_mem'),
		concat(current_setting('app.mark', true), current_setting('app.who', true), current_setting('app.tenant', true)),
		(SELECT count(*) FROM pg_class WHERE relnamespace = pg_my_temp_schema()), (SELECT count(*) FROM pg_listening_channels()),
		(SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
		(SELECT count(*) FROM pg_prepared_statements WHERE from_sql))`
)

// inspect checks what must hold after every program.
func (r *run) inspect() {
	if stats := r.db.LeaseStats(); stats.InUse > 0 {
		r.find("a slot is not back", "%v", r.db.Holders())
		return
	}
	r.inspectTransactions()
	r.inspectState()
	if ours, plain := r.contents(r.admins[0]), r.contents(r.admins[1]); ours != plain && !r.adrift {
		r.find("contents", "dblease:\n%s\noracle:\n%s", ours, plain)
	}
}

func (r *run) inspectTransactions() {
	if r.Lane == "sqlite" { // a full checkpoint needs every other connection to be outside a transaction
		var blocked int
		check(r.admins[0].QueryRowContext(r.ctx, "PRAGMA wal_checkpoint(TRUNCATE)").Scan(&blocked, new(int), new(int)))
		if blocked != 0 {
			r.find("a transaction is open", "it blocks a checkpoint")
		}
		return
	}
	var open []string
	check(r.admins[0].SelectContext(r.ctx, &open, "SELECT query"+ourSessions+" AND state LIKE 'idle in%'"))
	if len(open) > 0 {
		r.find("a transaction is open", "after %q", open)
	}
}

// inspectState holds a transaction on every open connection at once, which behind PgBouncer keeps as many of the server's.
func (r *run) inspectState() {
	query, fresh, got := postgresState, "", ""
	if r.Lane == "sqlite" {
		query = sqliteState
	}
	check(r.plain.GetContext(r.ctx, &fresh, query))
	for range r.db.LeaseStats().Open {
		tx := must(r.db.BeginTxx(r.ctx, &sql.TxOptions{ReadOnly: true}))
		defer func() { _ = tx.Rollback() }()
		check(tx.GetContext(r.ctx, &got, query))
		if got != fresh {
			r.find("a connection has state", "it has %q, and a new one %q", got, fresh)
		}
	}
}
