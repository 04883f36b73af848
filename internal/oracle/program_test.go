package oracle

import (
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"time"
)

// program is one test case. It is plain data, so that it can be shrunk, printed and kept. A zero field is the simplest choice.
type program struct {
	Lane        string // where it runs: "sqlite", "postgres", "pgbouncer" or "replica"
	Spares      int    `json:",omitzero"` // the pool's size, less one
	ReclaimIdle bool   `json:",omitzero"`
	Mode        string `json:",omitzero"` // pgx's default_query_exec_mode
	Tenancy     string `json:",omitzero"` // what makes a tenant: "custom", "role", "path" or "setup"
	Role        bool   `json:",omitzero"` // the URL names a role
	Steps       []step
}

// step is a call, or a block of steps.
type step struct {
	// A block is a "request", a "Run", a "Conn", an "InTx", a "Tx", a "pgx.Tx" or a "WithTx", or reads that run "together".
	// The other steps are a way in from ways_test.go, a "Yield", a "kill" of the connections, or a "migration" from outside.
	Do     string
	SQL    []statement `json:",omitzero"`
	Steps  []step      `json:",omitzero"`
	Tenant string      `json:",omitzero"` // "a", "b" or "none"; otherwise that of the block around it
	Option string      `json:",omitzero"` // of a statement, one of pgx's; of a lease, a mode; of a transaction, its options
	Mishap string      `json:",omitzero"`
	Outer  bool        `json:",omitzero"` // its context is from outside the transaction or lease that it is in
}

// statement is a text and its arguments.
type statement struct {
	Text string
	Args []string `json:",omitzero"` // as literals of SQL, or one of the words in value
	Is   string   `json:",omitzero"` // words that statements_test.go explains
}

func (s statement) is(kinds ...string) bool {
	return slices.ContainsFunc(strings.Fields(s.Is), func(kind string) bool { return slices.Contains(kinds, kind) })
}

// has reports whether some statement of the step is of one of the kinds.
func (s step) has(kinds ...string) bool {
	return slices.ContainsFunc(s.SQL, func(st statement) bool { return st.is(kinds...) })
}

// inline returns the text with its arguments written into it.
func (s statement) inline() string {
	text := s.Text
	for i, arg := range s.Args {
		text = strings.ReplaceAll(text, "$"+strconv.Itoa(i+1), arg)
	}
	return text
}

// value returns the argument that a word stands for. began is when the outermost block did.
func value(word string, began time.Time) any {
	switch word {
	case "NULL":
		return nil
	case "unencodable":
		return make(chan int)
	case "began":
		return began
	case "stored":
		return storedTime()
	}
	if n, err := strconv.Atoi(word); err == nil {
		return n
	}
	if x, err := strconv.ParseFloat(word, 64); err == nil {
		return x
	}
	return strings.Trim(word, "'")
}

// anyStep reports whether a step at any depth meets a condition.
func anyStep(steps []step, condition func(step) bool) bool {
	return slices.ContainsFunc(steps, func(s step) bool { return condition(s) || anyStep(s.Steps, condition) })
}

func toJSON[T any](v T) string {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(v) // plain data cannot fail
	return strings.TrimSpace(text.String())
}

// String returns the program as JSON, with a line for each step.
func (p program) String() string {
	steps := p.Steps
	p.Steps = nil
	return strings.TrimSuffix(toJSON(p), "null}") + listSteps(steps, "  ") + "}"
}

func listSteps(steps []step, indent string) string {
	var lines []string
	for _, s := range steps {
		inner := s.Steps
		s.Steps = nil
		line := toJSON(s)
		if len(inner) > 0 {
			line = strings.TrimSuffix(line, "}") + `,"Steps":` + listSteps(inner, indent+"  ") + "}"
		}
		lines = append(lines, "\n"+indent+line)
	}
	return "[" + strings.Join(lines, ",") + "]"
}
