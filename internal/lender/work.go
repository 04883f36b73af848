package lender

import "time"

// work is what a borrower has done with one lender, over all its loans.
type work struct {
	lender    *Lender       // nil until it has had a slot
	first     time.Duration // when it asked for its first, which gives its place in the queue
	started   time.Duration // when it got that
	firstWait time.Duration
	waited    time.Duration // for all of them
	held      time.Duration
}

func (w *work) begun() bool { return w.lender != nil }

// begin follows the grant of a slot.
func (w *work) begin(l *Lender, now, waited time.Duration) {
	if !w.begun() {
		w.lender = l
		w.started = now
		w.firstWait = waited
	}
}

func (t *Ticket) work() *work {
	if t.main != nil {
		return t.main.other
	}
	return &t.own
}

// StandFor makes a new ticket a part of the work of one that borrows from another lender.
func (t *Ticket) StandFor(main *Ticket) {
	if main.other == nil {
		main.other = new(work)
	}
	t.main = main
	t.Borrower = main.Borrower
}

// End says that the borrower is done, with this ticket and those that stood for it. It calls how only if a lender wants to know.
func (t *Ticket) End(how func() Ending) {
	for _, w := range [...]*work{&t.own, t.other} {
		if w != nil && w.begun() && (w.waited >= longWait || w.lender.suspicious.Load()) {
			w.lender.end(w, how())
		}
	}
}

func (l *Lender) end(w *work, how Ending) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.head != nil {
		l.shedder.note(w, how, l.Now())
		l.suspicious.Store(l.shedder.phase != calm)
	}
}
