// Package conformance holds the tests that every backend must pass: one or more for each promise in docs/promises.md.
package conformance
