// Package oracle tests dblease with generated programs. Each program runs on dblease and on the oracle, and the two are compared
// step by step. The oracle is plain sqlx or pgx on a twin database. It has a new connection for each lease, keeps no statements,
// and applies a tenant's settings by hand, so whatever survives from one lease into the next shows as a difference.
//
// To teach it a feature, add to the tables in statements_test.go, generate_test.go and ways_test.go. Where dblease means to
// differ, add an entry to differences_test.go. A program that fails is shrunk and printed; keep it in testdata once it passes.
package oracle
