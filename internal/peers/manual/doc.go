// Package manual checks that what the manual shows compiles: today's examples, and those of the last release, which users have
// written their programs against. After a release, add its new examples to testdata/released.md.
package manual
