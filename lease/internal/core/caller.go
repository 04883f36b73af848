package core

import (
	"context"
	"errors"
	"time"

	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/lender"
)

// caller is what a holder knows of whether its caller still wants the work, which the queues need to know under overload.
type caller struct {
	firstCtx context.Context // under which it first asked for a connection; nil until then
	failed   bool            // a call has failed after the caller had gone
	shed     *shedCall       // nil unless one of its calls has been shed
}

type shedCall struct {
	at  time.Duration
	err error
}

// gone reports whether the caller has given up. A context that a handler has cancelled itself says nothing of that, and nor does a
// deadline that it has set for some later statement.
func (h *Holder) gone() bool {
	var first error
	if h.firstCtx != nil {
		first = h.firstCtx.Err()
	}
	if h.lease == nil || h.lease.anonymous() {
		return first != nil
	}
	return first == context.DeadlineExceeded || h.lease.ctx.Err() != nil
}

// noteFailure follows a call that has failed. The caller has the turn.
func (h *Holder) noteFailure(ctx context.Context) {
	if ctx.Err() != nil && h.gone() {
		h.failed = true
	}
}

// NoteEnded follows a call that has been refused because its context had ended.
func (l *Lease) NoteEnded() {
	if l.ctx.Err() != nil {
		l.cutShort.Store(true)
	}
}

// noteShed follows a failed wait for a slot.
func (h *Holder) noteShed(err error) {
	if timeout, ok := errors.AsType[*dberrors.ConnectionTimeout](err); ok && timeout.Shed {
		h.shed = &shedCall{h.now(), err}
	}
}

func (h *Holder) ending() lender.Ending {
	switch {
	case h.failed, h.lease != nil && h.lease.cutShort.Load():
		return lender.CutShort
	case h.gone():
		return lender.Deserted
	}
	return lender.Finished
}
