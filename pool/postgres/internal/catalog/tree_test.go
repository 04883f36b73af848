package catalog

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/dblease/dblease/pool"
)

// The stored form of expressions differs between versions of the server, so these are read from a real one.
func TestTreesShowWhatAnExpressionDoes(t *testing.T) {
	d := open(t, "CREATE TABLE t (id int)")
	for query, want := range map[string]pool.Class{
		`SELECT 1 AS ":funcid 2078"`:                             0,
		"SELECT current_setting('a.b')":                          0,
		"SELECT current_setting('work_mem')":                     pool.Volatile,
		"SELECT current_setting(lower('a.b'))":                   pool.Volatile,
		"SELECT CURRENT_DATE":                                    pool.Volatile,
		"SELECT 'now'::text::date":                               pool.Volatile,
		"SELECT id FROM t TABLESAMPLE SYSTEM (1)":                pool.Volatile,
		"SELECT id FROM t FOR UPDATE":                            pool.Locks,
		"SELECT set_config('a.b', lower(')} {('), true)":         pool.Locks,
		"SELECT set_config('a.b', (true OR false)::text, false)": pool.State,
	} {
		d.Catalog = New(nil)
		d.exec("DROP VIEW IF EXISTS v; CREATE VIEW v AS " + query)
		require.Equal(t, want, d.judge("TABLE v").Class, query)
	}
}

// FuzzReadTrees checks that no text makes the reader panic, or hides a call that follows it.
func FuzzReadTrees(f *testing.F) {
	for _, seed := range []string{
		"{FUNCEXPR :funcid 2078 :args ({CONST :constvalue 7 [ 28 0 0 0 97 46 98 ]} {CONST} {CONST :constvalue 1 [ 1 0 ]})}",
		`{FUNCEXPR :funcid 2077 :args (}}{\`, "{QUERY :commandType 3 :relid 99999999999 :resulttype 16385 {ROWMARKCLAUSE}}",
		"{COERCEVIAIO :arg {CONST [ 110 111 119 ]} :resulttype 1082 :resultcollid 0 :coerceformat 1}",
	} {
		f.Add(seed, uint16(1))
	}
	f.Fuzz(func(t *testing.T, text string, n uint16) {
		oid := 16384 + uint32(n)
		read := readTrees([]string{text + " {FUNCEXPR :funcid " + strconv.Itoa(int(oid)) + " }"})
		require.Contains(t, read.calls, oid)
		for _, argument := range arguments(text) {
			require.True(t, strings.Contains(text, argument))
		}
	})
}
