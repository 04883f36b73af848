// Package pages tests the debug page, the example blog and the benchmark's report in Chromium, at the width of a desktop
// and of a phone. Set DBLEASE_SCREENSHOTS to a folder to keep a picture of each page that a test looks at.
package pages
