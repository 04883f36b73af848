package pool

// Class says what a statement does. Zero is a plain read, the only kind that may be cached.
type Class uint16

// The classes, which combine.
const (
	Volatile   Class = 1 << iota // may answer differently with no write in between
	Locks                        // takes a lock or makes a setting that ends with the transaction
	Write                        // changes stored data
	State                        // changes the connection beyond the transaction
	NeedsLease                   // has no effect that outlasts the connection's checkout
	Doubt                        // may do anything
	Boundary                     // begins or ends a transaction or savepoint
	LastWrite                    // asks about the connection's last write
	Rollback                     // is nothing but a ROLLBACK of the whole transaction
)

// Has reports whether c includes any of the classes in other.
func (c Class) Has(other Class) bool { return c&other != 0 }
