package oracle

import (
	"slices"
	"strings"

	"pgregory.net/rapid"
)

// generator makes one program. It first picks a few topics, ways and options, and then uses only those, because a fault needs
// the same few things to meet again and again.
type generator struct {
	t *rapid.T
	program
	working, failing []statement
	ways, options    []string
	mishaps          bool
	reads            []step // that the program repeats, so that the cache has something to answer
}

// below returns one of n numbers with equal chances. rapid's own integers favour the small ones.
func (g *generator) below(n int) int {
	sum := 0
	for range 12 {
		sum *= 2
		if rapid.Bool().Draw(g.t, "bit") {
			sum++
		}
	}
	return sum % n
}

func (g *generator) oneIn(n int) bool { return g.below(n) == 0 }

func pick[T any](g *generator, from ...T) T { return from[g.below(len(from))] }

func pickSome[T any](g *generator, n int, from ...T) (some []T) {
	for range n {
		some = append(some, pick(g, from...))
	}
	return some
}

// rarely returns one of the choices once in n times, and otherwise "".
func (g *generator) rarely(n int, choices ...string) string {
	if g.oneIn(n) {
		return pick(g, choices...)
	}
	return ""
}

func programs(lane string) *rapid.Generator[program] {
	return rapid.Custom(func(t *rapid.T) program {
		g := &generator{t: t, program: program{Lane: lane}}
		g.choosePool()
		g.chooseVocabulary()
		for range 4 + g.below(6) {
			g.Steps = append(g.Steps, g.outermost())
		}
		return g.program
	})
}

func (g *generator) choosePool() {
	g.Spares, g.ReclaimIdle = pick(g, 0, 0, 1, 2), g.oneIn(4)
	if g.Lane == "sqlite" {
		g.Tenancy = g.rarely(4, "setup")
		return
	}
	g.Tenancy = pick(g, "", "custom", "custom", "role", "path", "setup")
	if g.Lane == "pgbouncer" { // which chooses the mode
		return
	}
	g.Mode = g.rarely(2, "cache_describe", "describe_exec", "exec", "simple_protocol")
	g.Role = g.oneIn(6)
}

func (g *generator) chooseVocabulary() {
	topics, ways := postgresTopics(), slices.Concat(sqlWays(), pgxWays())
	if g.Lane == "sqlite" {
		topics, ways = sqliteTopics(), sqlWays()
	} else if g.oneIn(2) {
		g.options = pickSome(g, 2, pgxOptions()...)
	}
	g.working = slices.DeleteFunc(slices.Concat(pickSome(g, 1+g.below(3), topics...)...), g.rulesOut)
	if g.Tenancy != "" && g.Lane != "sqlite" {
		g.working = append(g.working, of("", showTenant), of("", showTenant))
	}
	g.failing = pickSome(g, 3, failures()...)
	g.ways = pickSome(g, 2+g.below(3), ways...)
	g.mishaps = g.oneIn(2)
	reads := slices.DeleteFunc(slices.Clone(g.working), func(s statement) bool {
		return !s.is("plain", "who") && s.Is != "" || !strings.HasPrefix(s.Text, "SELECT")
	})
	for range min(len(reads), 2) {
		way := pick(g, "Get", "Select", "Query", "pgx.Query")
		g.reads = append(g.reads, step{Do: way, SQL: []statement{g.fill(pick(g, reads...))}})
	}
}

// rulesOut leaves out the statements for which there is no right answer to compare with.
func (g *generator) rulesOut(s statement) bool {
	setsRole := g.Tenancy != "" && g.Tenancy != "path"
	return s.is("role") && setsRole || s.is("path") && g.Tenancy == "path" || // the oracle could not tell it from the tenant's
		g.Lane == "pgbouncer" && s.is("hidden", "name", "last") // the server connection is not the lease's own
}

func (g *generator) outermost() step {
	s := step{Do: pick(g, "request", "request", "request", "Run", "Run", "Conn", "", "")}
	if s.Do == "" {
		s = g.step(0)
	} else {
		s.Option = g.rarely(4, "Parallel", "Streaming")
		s.Steps = g.steps(1+g.below(7), 0)
	}
	if s.Do == "request" && len(g.reads) > 0 && g.oneIn(2) { // whatever a step has changed, the cache is asked about it
		var steps []step
		for _, inner := range s.Steps {
			steps = append(steps, g.reads[0], inner)
		}
		s.Steps = append(steps, g.reads[0])
	}
	if g.Tenancy != "" {
		s.Tenant = pick(g, "a", "a", "b", "b", "")
	}
	return s
}

func (g *generator) steps(n, depth int) (steps []step) {
	for range n {
		steps = append(steps, g.step(depth))
	}
	return steps
}

// step makes a step that is inside the given number of transactions.
func (g *generator) step(depth int) (s step) {
	switch n := g.below(100); {
	case n < 14 && depth < 2:
		s = step{Do: pick(g, "InTx", "InTx", "Tx", "pgx.Tx", "WithTx"), Steps: g.steps(g.below(5), depth+1)}
		s.Mishap = g.rarely(3, "rollback", "rollback", "panic", "hook panics")
		if depth == 0 {
			s.Option = g.rarely(5, "read only", "serializable")
		}
	case n < 17:
		s = step{Do: "Yield"}
	case n < 22:
		s = g.together()
	case n < 24 && g.mishaps:
		s = pick(g, step{Do: "kill"}, step{Do: "migration", SQL: []statement{pick(g, migrations()...)}})
	case n < 38 && len(g.reads) > 0:
		s = pick(g, g.reads[0], pick(g, g.reads...))
	default:
		s = g.call()
		s.Outer = g.oneIn(4)
	}
	if g.Tenancy != "" {
		s.Tenant = g.rarely(5, "a", "b", "none")
	}
	return s
}

func (g *generator) together() step {
	s := step{Do: "together"}
	for range 4 + g.below(12) {
		read := step{Do: pick(g, "Get", "Select", "Query", "pgx.Query", "pgx.QueryRow", "prepared"), SQL: []statement{g.statement()}}
		switch {
		case len(g.reads) > 0 && g.oneIn(4):
			read = pick(g, g.reads...)
		case !read.has("plain"):
			continue
		case g.mishaps:
			read.Mishap = g.rarely(5, "cancel", "cancel", "cancelled", "Valuer panics", "Scanner panics", "observer panics")
		}
		if g.options != nil {
			read.Option = g.rarely(3, g.options...)
		}
		if g.Tenancy != "" {
			read.Tenant = g.rarely(2, "a", "b", "none")
		}
		s.Steps = append(s.Steps, read)
	}
	return s
}

func (g *generator) call() step {
	s := step{Do: pick(g, g.ways...), SQL: []statement{g.statement()}}
	switch s.Do {
	case "script", "Raw script", "batch":
		s.SQL = g.script()
	case "batch.BeginTx":
		s.Option, s.Mishap = g.rarely(3, "serializable"), g.rarely(3, "rollback")
	case "COPY", "Raw COPY":
		s.SQL = []statement{g.fill(pick(g, of("write", "m v", "42|7"), of("write", "m v", "42"), of("write", "notes body", names),
			of("write", "items name", names), of("write", "items missing", names)))}
	default:
		if g.options != nil {
			s.Option = g.rarely(2, g.options...)
		}
		if g.mishaps {
			s.Mishap = g.rarely(4, "cancelled", "cancel", "Valuer panics", "Valuer panics", "Scanner panics", "rows left open",
				"tracer panics", "tracer panics late", "observer panics")
		}
	}
	return s
}

// script makes the statements of a script or a batch, which have at most one transaction of their own.
func (g *generator) script() (script []statement) {
	some := func(most int) {
		for range g.below(most + 1) {
			if s := g.statement(); !s.is("begin", "end", "savepoint", "alone", "unclosed") {
				script = append(script, s)
			}
		}
	}
	if g.oneIn(2) {
		some(4)
		return append(script, g.fill(pick(g, of("plain", "SELECT 1"), of("plain", "SELECT 1"), g.failing[0])))
	}
	some(pick(g, 0, 0, 0, 1))
	script = append(script, g.fill(of("begin", "BEGIN")))
	some(3)
	if !g.oneIn(4) {
		script = append(script, g.fill(pick(g, of("end", "COMMIT"), of("end", "COMMIT"), of("end rollback", "ROLLBACK"))))
		some(pick(g, 0, 0, 0, 1))
	}
	return script
}

// statement draws one in three from the failures.
func (g *generator) statement() statement {
	if len(g.working) == 0 || g.oneIn(3) {
		return g.fill(pick(g, g.failing...))
	}
	return g.fill(pick(g, g.working...))
}

// fill chooses a statement's arguments and its spelling.
func (g *generator) fill(s statement) statement {
	s.Args = slices.Clone(s.Args)
	for i, choices := range s.Args {
		s.Args[i] = pick(g, strings.Split(choices, "|")...)
	}
	verb, _, _ := strings.Cut(s.Text, " ")
	if verb != strings.ToUpper(verb) || !g.oneIn(pick(g, 8, 8, 2)) && !s.is("begin", "end") { // a name has one spelling
		return s
	}
	s.Text = pick(g, s.Text, s.Text, strings.ToLower(verb)+s.Text[len(verb):], strings.ToLower(verb)+s.Text[len(verb):],
		"/* commit; */ "+s.Text, "-- insert\n"+s.Text, "\n\t"+s.Text+" ;\n", s.Text+" -- end")
	return s
}
