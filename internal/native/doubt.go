package native

// Doubt says why dblease assumes the worst of some code that a statement runs.
type Doubt struct {
	Trigger   string // by which the code runs, with its table, or ""
	What      string // the function or table that is the cause
	Why       string // in words that can follow its name
	OnlyState bool   // it is known to set connection state, and nothing else is in doubt
	Pins      bool   // the statement calls it, and does not just set it off by a write
}

// Doubtful is a statement of the PostgreSQL backend.
type Doubtful interface {
	Doubts() []Doubt
}
