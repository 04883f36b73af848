package pool

import "time"

// Replicated is implemented by a [Pool] that may have read replicas. Closing it closes them.
type Replicated interface {
	// WatchReplicas starts to follow the replicas, and returns them. It is called once. mark gives the caller's count of
	// the changes that have committed, and warn hears each new reason why a replica cannot be used.
	WatchReplicas(mark func() uint64, warn func(replica, problem string)) []Replica
}

// Replica is a pool of connections to one standby. Its connections implement [ReplicaConn].
type Replica interface {
	Pool
	Name() string // its host and port
	// Progress says how far it has come. Replicas are followed only while this is called now and then.
	Progress() Progress
}

// Progress describes the newest moment of which a replica has replayed all. It is zero if there is none.
type Progress struct {
	Problem  string // why the replica cannot be used, or ""
	At       time.Time
	Mark     uint64 // the caller's count then
	Position uint64 // in the primary's log
}

// ReplicaConn is implemented by a replica's connections.
type ReplicaConn interface {
	// Answers reports whether a standby answers the statement that was classified last as the primary would, and from which
	// tables. It makes that statement fail unless this very server has come as far as p.
	Answers(p Progress) (Tables, bool)
}
