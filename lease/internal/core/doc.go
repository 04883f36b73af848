// Package core is the state machine behind a lease. A [Lease] is a unit of work, with its name, totals and cache. A [Holder] is
// its right to one connection, with that connection's transaction, unread rows and tenant.
//
// It guarantees that:
//   - a lease ends when its last user does, its connections then go back, and no cached answer outlives it;
//   - calls on a holder run one at a time, and a pinned connection stays;
//   - a statement runs under its own tenant or not at all;
//   - no call carries on without what a lost connection took with it.
//
// It knows nothing of any one backend.
package core
