package postgres

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/pool"
)

// knownSetting finds, in one of pgx's parse errors, the name of the setting at fault.
var knownSetting = regexp.MustCompile(`\b(port|ssl\w+|connect_timeout|target_session_attrs|pool_\w+|service|` +
	`\w+_cache_capacity|default_query_exec_mode)\b`)

// freeText finds the parameters of a URL in which an @ is to be expected.
var freeText = regexp.MustCompile(`[?&](user|password|host|application_name|passfile|ssl\w+)=[^&]*`)

var secondURL = regexp.MustCompile(`(?i)[\s,;]postgres(ql)?://`)

// parseURL returns pgx's configuration and ours, resolved, each with what the other's part of the settings implies.
func parseURL(given pool.Config) (*pgxpool.Config, pool.Config, error) {
	cfg, err := given.Resolve()
	if err != nil {
		return nil, cfg, err
	}
	u, err := dburl.ParseFor(dburl.Postgres, cfg.URL)
	if err != nil {
		return nil, cfg, err
	}
	if err := u.CheckText(); err != nil {
		return nil, cfg, err
	}
	text := u.Rest
	if u.Scheme != "" {
		if err := checkShape(u.Rest); err != nil {
			return nil, cfg, err
		}
		text = u.Scheme + ":" + u.Rest
	}
	// pgxpool fills in pool_max_conns, so only pgx can tell whether the URL had it.
	plain, err := pgx.ParseConfig(text)
	if err != nil {
		return nil, cfg, parseError(err)
	}
	names := []string{plain.Host, plain.User, plain.Database}
	for _, fallback := range plain.Fallbacks {
		names = append(names, fallback.Host)
	}
	if err := u.CheckParts(names, plain.RuntimeParams); err != nil {
		return nil, cfg, err
	}
	config, err := pgxpool.ParseConfig(text)
	if err != nil {
		return nil, cfg, parseError(err)
	}
	if _, set := plain.RuntimeParams["pool_max_conns"]; set {
		if given.Size != 0 && given.Size != int(config.MaxConns) {
			return nil, cfg, fmt.Errorf("dblease: DATABASE_URL has pool_max_conns=%d, but DATABASE_POOL_SIZE "+
				"(Config.Size) is %d; want only one of them, or both equal", config.MaxConns, given.Size)
		}
		given.Size = int(config.MaxConns)
	}
	if text, set := config.ConnConfig.RuntimeParams["pgbouncer"]; set {
		delete(config.ConnConfig.RuntimeParams, "pgbouncer")
		on, err := strconv.ParseBool(text)
		if err != nil {
			return nil, cfg, fmt.Errorf("dblease: DATABASE_URL has pgbouncer=%q; want true or false", dburl.Redact(text))
		}
		given.TransactionPooling = given.TransactionPooling || on
	}
	if _, set := plain.RuntimeParams["pool_max_conn_lifetime_jitter"]; !set {
		config.MaxConnLifetimeJitter = config.MaxConnLifetime / 10
	}
	if given.TransactionPooling && len(given.OnConnect) > 0 {
		return nil, cfg, errors.New("dblease: Config.OnConnect cannot work with TransactionPooling, where " +
			"connections are shared; use ALTER ROLE … SET, or WithSettings")
	}
	given.Shards = 1 // so that a quiet pool keeps to its warmest connection
	cfg, err = given.Resolve()
	return config, cfg, err
}

// checkShape refuses a URL in which part of the password would be taken for a host, a database or a setting, and so
// would show in the error from connecting.
func checkShape(rest string) error {
	rest, ok := strings.CutPrefix(rest, "//")
	if !ok {
		return errors.New("dblease: DATABASE_URL lacks // after its scheme; want postgres://user:password@host/name")
	}
	authority, path, _ := strings.Cut(rest, "/")
	if secondURL.MatchString(rest) {
		return errors.New("dblease: DATABASE_URL holds more than one URL; want only one")
	}
	if strings.Count(authority, "@") > 1 || strings.Contains(freeText.ReplaceAllString(path, ""), "@") {
		return errors.New("dblease: DATABASE_URL has a misplaced @; in a user name, password or parameter, " +
			"write @ as %40 and / as %2F")
	}
	return nil
}

// parseError replaces pgx's message, which can quote the password.
func parseError(err error) error {
	const want = "want postgres://user:password@host:5432/name?sslmode=require, with special characters " +
		"percent-encoded, or a string such as host=localhost dbname=name"
	reason := err.Error()
	reason = reason[strings.LastIndex(reason, "`: ")+1:]
	if setting := knownSetting.FindString(reason); setting != "" && !strings.Contains(reason, `"`+setting) {
		return fmt.Errorf("dblease: DATABASE_URL, or a PG* variable, has a bad %s; %s", setting, want)
	}
	return fmt.Errorf("dblease: DATABASE_URL is malformed; %s", want)
}
