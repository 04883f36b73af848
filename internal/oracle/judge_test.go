package oracle

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// event is one call, with all that decides whether dblease may differ from the oracle in it.
type event struct {
	step
	run *run
	scene
	history          // before the call
	wasInTx bool     // on the oracle
	beside  *session // of the transaction that has the lease's own connection, if the call needs a second

	got, want outcome
}

func (r *run) newEvent(at scene, s step, beside *session) *event {
	return &event{step: s, run: r, scene: at, history: at.session.history, wasInTx: at.session.inTx(), beside: beside}
}

// judge runs a call on the oracle, unless dblease has rightly refused it, and compares the two.
func (r *run) judge(e *event, onOracle func() outcome) {
	if errors.Is(e.got.err, errCannotNest) || r.finding != nil || r.adrift {
		return
	}
	r.calls++
	if e.got.err != nil {
		r.failed++
	}
	txEnded := e.depth > 0 && !e.wasInTx
	if !e.keyRefused() && !txEnded && e.Mishap != "cancelled" {
		e.session.become(e.tenant)
	}
	for _, d := range differences() {
		if d.refuses == nil {
			continue
		}
		if applies, refused := d.refuses(e); applies && (refused || d.always && e.got.err != nil) {
			d.follow(e)
			return
		} else if applies && d.always {
			r.find("not refused: "+d.manual, "%s\ndblease: %v", toJSON(e.step), e.got)
			return
		}
	}
	e.want = onOracle()
	e.session.note(e)
	got, want := e.got, e.want
	for _, d := range differences() {
		if d.excuses != nil {
			d.excuses(e)
		}
	}
	if e.got.String() != e.want.String() && !r.adrift {
		e.Steps = nil
		r.find(fmt.Sprintf("%s: %q for %q", e.Do, classOf(e.got.err), classOf(e.want.err)),
			"%s\ndblease: %v %v\noracle:  %v %v", toJSON(e.step), got, got.err, want, want.err)
		if len(e.SQL) > 0 {
			r.finding.statement = strings.ToLower(strings.Trim(comment.ReplaceAllString(e.SQL[0].Text, ""), " \t\n;"))
		}
	}
}

var comment = regexp.MustCompile(`/\*.*\*/|--.*`)

// note follows a call that has run on the oracle.
func (s *session) note(e *event) {
	succeeded := e.want.ran()
	if succeeded && (e.has("state") || e.inRaw()) {
		s.hasState = true
	}
	if succeeded && e.has("write") {
		s.wrote = true
	}
	s.strayCounts = s.strayCounts || e.has("alone") || e.has("write") && !succeeded
	if succeeded && e.has("write", "ddl") || e.has("begin", "end", "savepoint") || e.inRaw() || len(e.SQL) == 0 {
		s.undone = false
	}
	if e.run.Lane == "sqlite" && e.wasInTx && !succeeded && !e.has("end") && len(e.SQL) > 0 && !s.inTx() {
		s.lost = true
	}
}

func (e *event) inRaw() bool { return strings.HasPrefix(e.Do, "Raw") }

// fleeting reports whether nothing that follows the call will run on its connection.
func (e *event) fleeting() bool {
	return e.beside != nil || e.lease == nil && e.conn == nil && e.depth == 0
}

// moved reports whether the lease has had more than one connection.
func (e *event) moved() bool { return e.lease != nil && e.run.db.Totals(e.lease).Checkouts > 1 }

func (e *event) failsWith(target error) bool { return errors.Is(e.got.err, target) }

func (e *event) says(text string) bool {
	return e.got.err != nil && strings.Contains(e.got.err.Error(), text)
}

// keyRefused reports whether the call would change the key of WithSetup where the manual says that it cannot.
func (e *event) keyRefused() bool {
	return e.run.setsUpSessions() && e.hasState && !e.wasInTx && !e.lost && e.depth == 0 && e.tenant != e.session.tenant
}

// position returns the index of the step's first statement of a kind, or -1.
func (e *event) position(kind string) int {
	for i, s := range e.SQL {
		if s.is(kind) {
			return i
		}
	}
	return -1
}
