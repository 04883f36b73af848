package standby

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// A lineage is a cluster's identifier and its timeline, which changes at each promotion. Positions of different lineages cannot be
// compared. Each source of a standby's timeline may be late or hidden, but none is early.
const (
	clusterID       = "(pg_catalog.pg_control_system()).system_identifier"
	standbyTimeline = `greatest((pg_catalog.pg_control_checkpoint()).timeline_id,
		(pg_catalog.pg_control_recovery()).min_recovery_end_timeline, (SELECT received_tli FROM pg_catalog.pg_stat_wal_receiver))`
)

// identity is what decides a connection's answers, apart from how far its server has come. It never changes.
type identity struct {
	cluster  string
	timeline string // only a standby's is right
	database string
	roles    [2]string // the one that has logged in, and the one in force
	names    []string  // of the settings that are compared
	values   []string
}

// answerSettings lists the server's own settings that change what a query means, or how its values are written.
func answerSettings() []string {
	return []string{
		"search_path", "row_security", "TimeZone", "timezone_abbreviations", "DateStyle", "IntervalStyle", "extra_float_digits",
		"bytea_output", "client_encoding", "lc_monetary", "lc_numeric", "lc_time", "default_text_search_config", "xmlbinary", "xmloption",
		"array_nulls", "backslash_quote", "standard_conforming_strings", "transform_null_equals", "quote_all_identifiers",
		"gin_fuzzy_search_limit", "lo_compat_privileges",
	}
}

var customOption = regexp.MustCompile(`(?:^|\s)(?:-c\s*|--)([^\s=]+\.[^\s=]+)=`)

// CustomSettings returns the names of the custom settings among a connection's parameters. The server cannot list those.
func CustomSettings(params map[string]string) (names []string) {
	for name := range params {
		if strings.Contains(name, ".") {
			names = append(names, name)
		}
	}
	for _, option := range customOption.FindAllStringSubmatch(params["options"], -1) {
		names = append(names, strings.ReplaceAll(option[1], "-", "_"))
	}
	return names
}

func (w *Watch) comparedSettings() []string {
	custom := slices.Clone(w.primary.Settings)
	for _, s := range w.standbys {
		custom = append(custom, s.server.Settings...)
	}
	slices.Sort(custom)
	return append(answerSettings(), slices.Compact(custom)...)
}

func (p *probe) identify(ctx context.Context) (identity, error) {
	query := "SELECT " + clusterID + ", " + standbyTimeline + ", pg_catalog.current_database() AS dblease_identity, session_user, current_user"
	var params [][]byte
	for i, name := range p.settings {
		query += fmt.Sprintf(", pg_catalog.current_setting($%d, true)", i+1)
		params = append(params, []byte(name))
	}
	row, err := p.queryRow(ctx, query, params...)
	if err != nil {
		return identity{}, err
	}
	return identity{
		cluster: row[0], timeline: row[1], database: row[2], roles: [2]string{row[3], row[4]}, names: p.settings, values: row[5:],
	}, nil
}

// difference says why a standby would answer differently from the primary, or returns "". It quotes no value, since one may be a secret.
func (standby identity) difference(primary identity) string {
	switch {
	case standby.cluster != primary.cluster:
		return "it belongs to another cluster"
	case standby.database != primary.database:
		return "its URL names another database than the primary's"
	case standby.roles != primary.roles:
		return "its URL names another user or role than the primary's, which could see other rows"
	}
	for i, name := range standby.names {
		if standby.values[i] != primary.values[i] {
			return "its setting " + name + " differs from the primary's; give it the same value in both URLs"
		}
	}
	return ""
}
