package oracle

import (
	"context"
	"sync"
	"time"
)

// playTogether makes reads from several goroutines at once. The oracle then makes them one by one.
func (r *run) playTogether(at scene, s step) {
	if at.conn != nil || at.depth > 0 || at.session != nil && at.session.inTx() { // there, their order would matter
		return
	}
	if at.session == nil {
		at.session = &session{run: r}
		defer at.session.close()
	}
	if anyStep(s.Steps, func(read step) bool { return read.Mishap == "cancel" }) {
		r.playCall(at, step{Do: "Get", SQL: []statement{of("plain", "SELECT 1")}}, nil) // so that no cancel meets a setup
	}
	events := make([]*event, len(s.Steps))
	for i, read := range s.Steps {
		if r.setsUpSessions() { // a change of key resets the connection, so there too the order would matter
			read.Tenant = ""
		}
		read = r.fit(at, read)
		if read.Mishap == "cancel" {
			read.SQL = []statement{r.endless()}
		}
		events[i] = r.newEvent(r.enter(at, read.Tenant), read, nil)
	}
	var running sync.WaitGroup
	for i, e := range events {
		running.Go(func() {
			if e.Mishap == "cancel" { // some come while it waits, some while it runs, and some after the others have moved
				e.got = r.makeAndCancel(e.scene, e.step, time.Duration(1+i*i%17)*time.Millisecond)
			} else {
				e.got = r.callOf(e).make(withMishap(e.ctx, e.Mishap), e.target)
			}
		})
	}
	running.Wait()
	for _, e := range events {
		r.steps++
		r.judge(e, func() outcome {
			if e.Mishap == "cancel" {
				return outcome{err: context.Canceled}
			}
			return r.onOracle(e.scene, r.callOf(e))
		})
	}
}

func (r *run) callOf(e *event) call { return call{step: e.step, roles: r.roles, began: r.began} }
