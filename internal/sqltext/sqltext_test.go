package sqltext

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestStatements(t *testing.T) {
	for dialect, statements := range map[Dialect][]string{
		SQLite: {
			"SELECT ';', \";\", `;`, [;] /* /* ; */", "SELECT 'it''s;\\'", "SELECT 1 -- ;\r;\n",
			"CREATE TEMP TRIGGER t AFTER INSERT ON a BEGIN SELECT CASE 1 WHEN 1 THEN 2 END; DELETE FROM b; END",
		},
		Postgres: {
			"SELECT $$;$$, $a$ $$; $a$, a$b$ /* /* ; */ ; */", `SELECT E'\';', e'' ` + "\n" + `'\';'`, "SELECT a[1], $1",
			"CREATE RULE r AS ON INSERT TO a DO (SELECT 1; SELECT 2)", "CREATE TRIGGER t AFTER INSERT ON a EXECUTE FUNCTION f()",
			"CREATE OR REPLACE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; SELECT 2; END",
		},
	} {
		var got []string
		for s := range dialect.Statements(";" + strings.Join(statements, "; ;\r\n") + "; -- end") {
			got = append(got, s.Text)
		}
		require.Equal(t, statements, got)
	}
}

func TestMask(t *testing.T) {
	require.Equal(t, `SELECT "u".?, x? FROM "u" WHERE a = ? AND b IN (?, -?, ?1, :c)`,
		SQLite.Mask("SELECT \"u\".'n',\n\tx'ff' FROM \"u\" /* 'x */ WHERE a = \"secret\" AND b IN (1.5, -0xff, ?1, :c) -- 7"))
	require.Equal(t, `SELECT ?, ?, "a b", $1, ?`, Postgres.Mask("SELECT $x$a$x$, E'\\'a', \"a\nb\", $1, 'never closed"))
	require.Equal(t, `SELECT ?…`, Postgres.Mask(`SELECT 'a\'secret'`))
	require.Less(t, len(SQLite.Mask(strings.Repeat("SELECT a; ", 1000))), 210)
}

func FuzzLexer(f *testing.F) {
	for _, seed := range []string{"SELECT 'a''b' -- c", "$a$ $", "/* /* */", "E'\\", "[a];\uFEFF.5e+3", "create trigger;end;"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, src string) {
		for _, d := range []Dialect{SQLite, Postgres} {
			end := 0
			for token := range d.Tokens(src) {
				require.True(t, token.Pos >= end && token.Text != "" && strings.HasPrefix(src[token.Pos:], token.Text))
				end = token.Pos + len(token.Text)
				token.Value()
				d.Spell(token)
			}
			for s := range d.Statements(src) {
				require.NotEmpty(t, s.Tokens)
				d.NameAt(s.Tokens, 0)
			}
			d.ParseName(src)
			require.NotContains(t, d.Mask(src), "\n")
			literal := "'" + strings.ReplaceAll(src, "'", "''") + "'"
			require.Contains(t, []string{"SELECT ?", "SELECT ?…"}, d.Mask("SELECT "+literal))
		}
	})
}

func TestANumberOnPostgresEndsWhereANameBegins(t *testing.T) {
	for text, want := range map[string]string{
		"1..f": "1", "1from": "1", "1.5e-3x": "1.5e-3", "1else": "1", ".5": ".5", "0xFF_ff,": "0xFF_ff", "1_000.": "1_000.", "0or": "0",
	} {
		for token := range Postgres.Tokens(text) {
			require.Equal(t, Token{Kind: Number, Text: want}, token, text)
			break
		}
	}
}
