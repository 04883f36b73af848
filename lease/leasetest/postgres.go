package leasetest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres"
)

// Postgres returns a DB on a new database, which it drops afterwards. The URL names any database on the server, and a
// role that may create others.
func Postgres(t testing.TB, url string, opts ...lease.Option) *lease.DB {
	t.Helper()
	return PostgresWith(t, Config{Pool: pool.Config{URL: url}}, opts...)
}

// Config describes a test's PostgreSQL database.
type Config struct {
	// Pool configures the DB. Its URL names any database on the server, and a role that may create others.
	Pool pool.Config
	// Template names a database to copy, such as one that has been migrated. Nobody may be connected to it.
	Template string
	// Unprivileged connects as a new role, which may read and write every table but is bound by row-level security, as a
	// superuser is not. It may switch to any role of the server that is no superuser, as WithSettings may ask it to, but has
	// none of their privileges until it does. Making it needs a superuser's URL.
	Unprivileged bool
}

// PostgresWith is [Postgres] with more choices.
func PostgresWith(t testing.TB, cfg Config, opts ...lease.Option) *lease.DB {
	t.Helper()
	server, name, password := cfg.Pool.URL, "leasetest_"+strings.ToLower(rand.Text()), ""
	_, err := cfg.Pool.Resolve() // an empty URL, as from an unset variable, must not lead to some default server
	must(t, err)
	create := "CREATE DATABASE " + name
	if cfg.Template != "" {
		create += " TEMPLATE " + pgx.Identifier{cfg.Template}.Sanitize()
	}
	if cfg.Unprivileged {
		password, create = rand.Text(), create+" OWNER "+name
		must(t, administer(server, fmt.Sprintf(createRole, name, password)))
		t.Cleanup(func() { must(t, administer(server, fmt.Sprintf(dropRole, name))) })
	}
	must(t, administer(server, create))
	t.Cleanup(func() { must(t, administer(server, "DROP DATABASE "+name+" WITH (FORCE)")) })
	cfg.Pool.URL, err = redirect(server, name, password)
	must(t, err)
	p, err := postgres.Open(t.Context(), cfg.Pool)
	must(t, err)
	return watch(t, p, opts)
}

// The role is a member of the others through one that does not inherit. Otherwise it would count as the owner of their tables, and so
// skip their policies. The lock keeps other tests from dropping one of those roles meanwhile.
const (
	createRole = `LOCK pg_catalog.pg_authid IN SHARE ROW EXCLUSIVE MODE;
CREATE ROLE %[1]s_via NOINHERIT;
CREATE ROLE %[1]s LOGIN PASSWORD '%[2]s' IN ROLE pg_read_all_data, pg_write_all_data, %[1]s_via;
DO $$ DECLARE other name; BEGIN
	FOR other IN SELECT rolname FROM pg_catalog.pg_roles WHERE NOT rolsuper AND rolname !~ '^(pg|leasetest)_' LOOP
		EXECUTE 'GRANT ' || quote_ident(other) || ' TO %[1]s_via';
	END LOOP;
END $$`
	dropRole = `LOCK pg_catalog.pg_authid IN SHARE ROW EXCLUSIVE MODE; DROP ROLE %[1]s, %[1]s_via`
)

// redirect returns the address of the database with this name. Given a password, it connects as the role of that name too.
func redirect(address, name, password string) (string, error) {
	if parsed, err := dburl.Parse(address); err != nil || parsed.Scheme == "" { // of two equal keywords, the later counts
		address += " dbname=" + name
		if password != "" {
			address += " user=" + name + " password=" + password
		}
		return address, err
	}
	u, err := url.Parse(strings.TrimSpace(address))
	if err != nil {
		return "", errors.New("the URL cannot be parsed") // its own text would show the password
	}
	query := u.Query()
	query.Del("dbname")
	query.Del("database")
	if password != "" {
		query.Del("user")
		query.Del("password")
		u.User = url.UserPassword(name, password)
	}
	u.Path = "/" + name
	u.RawQuery = strings.ReplaceAll(query.Encode(), "+", "%20")
	return u.String(), nil
}

func administer(url, query string) error {
	p, err := postgres.Open(context.Background(), pool.Config{URL: url})
	if err != nil {
		return err
	}
	db := lease.New(p)
	defer db.Close()
	_, err = db.Exec(query)
	return err
}
