package classify

import (
	"cmp"
	"regexp"
	"slices"

	"github.com/dblease/dblease/internal/sqltext"
	"github.com/dblease/dblease/pool"
)

// Body is what the source of a PostgreSQL function shows.
type Body struct {
	Verdict
	Doubt   string  // why its class has Doubt, in words that can follow "it"
	Assigns Columns // of the row that it returns, if it is a trigger

	Dynamic   bool // it runs a text that it builds or is given
	QuotesDDL bool // one of its strings could be a text that changes the schema
}

// SQLBody classifies the source of a function that is written in SQL.
func SQLBody(src string) Body {
	r := newBodyReader()
	for s := range r.dialect.StatementsKeeping(src, valueMatters) {
		r.sql(s.Tokens)
	}
	return r.body(src)
}

// PLpgSQLBody classifies the source of a function that is written in PL/pgSQL. It counts every branch, whether or not that runs.
func PLpgSQLBody(src string) Body {
	r := newBodyReader()
	for s := range r.dialect.StatementsKeeping(src, valueMatters) {
		for ts := s.Tokens; len(ts) > 0; {
			ts = r.step(ts)
		}
	}
	r.Perishable = false // the function keeps its own plans, however its caller was prepared
	return r.body(src)
}

// UnreadBody stands for the source of a function in any other language.
func UnreadBody(language, src string) Body {
	return Body{Verdict: Verdict{Class: pool.Doubt}, Doubt: "is written in " + language, Dynamic: true, QuotesDDL: mentionsDDL.MatchString(src)}
}

var mentionsDDL = regexp.MustCompile(`(?i)(\b|\\[nt])(create|alter|drop)\b`)

// bodyReader is a classifier for a function's source.
type bodyReader struct {
	classifier
	doubt     string
	assigns   Columns
	dynamic   bool // it runs texts that it builds
	declaring bool // a DECLARE section is being read
}

func newBodyReader() *bodyReader {
	return &bodyReader{classifier: classifier{dialect: sqltext.Postgres, wrote: true}}
}

func (r *bodyReader) body(src string) Body {
	switch {
	case r.Schema:
		r.inDoubt("may change the schema")
	case r.Replans:
		r.inDoubt("makes or drops temporary objects")
	case r.SetsPath:
		r.inDoubt("may change the role or the search path")
	case r.Class.Has(pool.Boundary):
		r.inDoubt("commits or rolls back")
	case r.Class.Has(pool.Doubt):
		r.inDoubt("has a statement whose effect its text does not show")
	}
	r.Class &^= pool.Boundary | pool.NeedsLease // a function cannot be refused for what only a statement could mean
	body := Body{Verdict: r.verdict(), Doubt: r.doubt, Assigns: r.assigns, Dynamic: r.dynamic}
	for t := range r.dialect.Tokens(src) {
		body.QuotesDDL = body.QuotesDDL || t.Kind == sqltext.String && mentionsDDL.MatchString(t.Text)
	}
	return body
}

func (r *bodyReader) inDoubt(why string) {
	r.Class |= pool.Doubt
	r.doubt = cmp.Or(r.doubt, why)
}

func (r *bodyReader) sql(ts sqltext.Tokens) {
	if ts.At(1).Is("constraints") && ts.Index("immediate") > 0 {
		r.inDoubt("runs deferred triggers with SET CONSTRAINTS")
	}
	if len(ts) > 0 {
		r.Class |= r.statement(ts)
	}
}

// expression reads what PL/pgSQL runs by putting SELECT before it.
func (r *bodyReader) expression(ts sqltext.Tokens) { r.Class |= r.query(ts) }

// step reads the first part of what lies between two semicolons, and returns the rest. All but the last part are keywords that
// open a block, a branch or a loop.
func (r *bodyReader) step(ts sqltext.Tokens) (rest sqltext.Tokens) {
	switch word := ts[0]; {
	case word.Is("#"): // an option of the compiler
		return after(ts, 3)
	case word.Is("<"): // a <<label>>
		return after(ts, 5)
	case word.Is("declare", "begin"):
		r.declaring = word.Is("declare")
		return ts[1:]
	case r.declaring:
		r.declaration(ts)
	case targetLength(ts) > 0:
		r.assign(ts[:targetLength(ts)])
		r.expression(ts)
	case word.Is("else", "loop", "exception"):
		return ts[1:]
	case word.Is("if", "elsif", "elseif", "when"):
		return r.condition(ts[1:], "then")
	case word.Is("while"):
		return r.condition(ts[1:], "loop")
	case word.Is("case"):
		subject, _ := cut(ts[1:], "when")
		r.expression(subject)
		return ts[1+len(subject):]
	case word.Is("for", "foreach"):
		variables, source := cut(ts[1:], "in")
		source, rest = cut(source, "loop")
		r.assign(variables)
		r.source(source)
	default:
		r.simple(ts)
	}
	return rest
}

func (r *bodyReader) condition(ts sqltext.Tokens, end string) (rest sqltext.Tokens) {
	condition, rest := cut(ts, end)
	r.expression(condition)
	return rest
}

// source reads what a loop goes over: a statement, a text to execute, a range, an array or a cursor.
func (r *bodyReader) source(ts sqltext.Tokens) {
	if ts.At(0).Is("execute", "explain", "show", "fetch", "call") {
		r.command(ts)
	} else {
		r.expression(ts)
	}
}

// simple reads a statement that opens no block.
func (r *bodyReader) simple(ts sqltext.Tokens) {
	switch word, rest := ts[0], ts[1:]; {
	case word.Is("end", "null", "close"):
	case word.Is("exit", "continue"):
		_, condition := cut(rest, "when")
		r.expression(condition)
	case word.Is("perform", "assert"):
		r.expression(rest)
	case word.Is("return"):
		r.result(rest)
	case word.Is("raise"):
		r.raise(rest)
	case word.Is("get"):
		r.assign(rest)
		r.expression(rest)
	case word.Is("open"):
		r.Class |= pool.Locks // the cursor lasts until the transaction ends
		cursor, query := cut(rest, "for")
		r.declare(cursor.At(0))
		r.expression(cursor)
		r.source(query)
	case word.Is("fetch", "move"):
		r.Class |= pool.Locks
		count, _ := cut(r.withoutInto(rest), "from")
		r.declare(count.At(0)) // the direction
		r.expression(count)
	default:
		r.command(r.withoutInto(ts))
	}
}

// command reads a statement of SQL, or the EXECUTE of a text.
func (r *bodyReader) command(ts sqltext.Tokens) {
	if ts.At(0).Is("execute") {
		r.dynamic = true
		r.inDoubt("runs dynamic SQL with EXECUTE")
		return
	}
	if ts.At(0).Is("call") {
		r.assign(ts) // a procedure may change its arguments
	}
	r.sql(ts)
}

// result reads what follows RETURN.
func (r *bodyReader) result(ts sqltext.Tokens) {
	switch {
	case len(ts) == 1 && ts[0].Is("new", "old", "null"):
	case ts.At(0).Is("query") && len(ts) > 1 && !ts[1].Is("."):
		r.source(ts[1:])
	default:
		r.assigns = AnyColumn
		r.expression(ts)
	}
}

// raise reads what follows RAISE.
func (r *bodyReader) raise(ts sqltext.Tokens) {
	if ts.At(0).Is("debug", "log", "info", "notice", "warning") {
		r.Class |= pool.Volatile // an answer from the cache would not send the message
	}
	message, options := cut(ts, "using")
	_, args := cut(message, ",")
	r.expression(args)
	r.expression(options)
}

// declaration reads one item of a DECLARE section.
func (r *bodyReader) declaration(ts sqltext.Tokens) {
	name, rest := ts[0], ts[1:]
	r.assign(ts[:1])
	if rest.At(0).Is("alias") {
		r.assign(rest)
		return
	}
	if rest.At(0).Is("cursor", "scroll", "no") {
		r.declare(name)
		_, query := cut(rest, "for", "is")
		r.source(query)
		return
	}
	if rest.At(0).Is("constant") {
		rest = rest[1:]
	}
	typeName, value := cut(rest, "default", "=")
	r.expression(value)
	switch percent := typeName.Index("%"); {
	case percent < 0:
		r.typeAt(typeName, 0)
	case typeName.At(percent + 1).Is("rowtype"):
		r.template(typeName[:percent])
	case percent > 2:
		r.template(typeName[:percent-2]) // without the column
	}
}

func (r *bodyReader) template(ts sqltext.Tokens) {
	name, _ := r.dialect.NameAt(ts, 0)
	r.use(Use{Kind: Template, Name: name})
}

// withoutInto returns a statement without the clause that names the variables for its result.
func (r *bodyReader) withoutInto(ts sqltext.Tokens) sqltext.Tokens {
	for i, t := range ts {
		if !t.Is("into") || ts.At(i-1).Is("insert", "merge", ".") {
			continue
		}
		end := i + 1
		if ts.At(end).Is("strict") {
			end++
		}
		for ts.At(end+1).Is(".", ",") {
			end += 2
		}
		end = min(end+1, len(ts))
		r.assign(ts[i:end])
		return slices.Concat(ts[:i], ts[end:])
	}
	return ts
}

// assign notes the columns of a trigger's row among tokens that name variables which are being set.
func (r *bodyReader) assign(ts sqltext.Tokens) {
	for i, t := range ts {
		if !t.IsName() || t.Value() != "new" && t.Value() != "old" {
			continue
		}
		if ts.At(i+1).Is(".") && ts.At(i+2).IsName() {
			r.assigns = r.assigns.With(r.dialect.Spell(ts[i+2]))
		} else {
			r.assigns = AnyColumn
		}
	}
}

// targetLength returns how many tokens name the variable with which an assignment starts, or 0 if ts is no assignment.
func targetLength(ts sqltext.Tokens) int {
	end := 1
	for ts.At(end).Is(".") {
		end += 2
	}
	if ts.At(end).Is("=", "[") || ts.At(end).Is(":") && ts.At(end+1).Is("=") {
		return end
	}
	return 0
}

// cut splits tokens around the first of some words that is outside all brackets, which is how PL/pgSQL finds the end of an expression.
func cut(ts sqltext.Tokens, words ...string) (before, rest sqltext.Tokens) {
	for i := 0; i < len(ts); i += closing(ts[i:]) {
		if ts[i].Is(words...) && !ts.At(i-1).Is(".") {
			return ts[:i], ts[i+1:]
		}
	}
	return ts, nil
}

func after(ts sqltext.Tokens, n int) sqltext.Tokens { return ts[min(n, len(ts)):] }
