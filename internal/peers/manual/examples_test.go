package manual

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var (
	goBlock    = regexp.MustCompile("(?ms)^```go\n(.*?)^```")
	importPath = regexp.MustCompile(`(?m)^\t(?:\w+ )?"(.*)"$`)
)

// compiler checks the types of examples. An example is a part of a program, so it may leave a variable or an import unused.
type compiler struct {
	surroundings string
	files        *token.FileSet
	packages     types.Importer
}

func newCompiler(t *testing.T) *compiler {
	c := &compiler{surroundings: read(t, "testdata/surroundings.go.txt"), files: token.NewFileSet()}
	args := []string{"list", "-export", "-deps", "-f", "{{.ImportPath}}={{.Export}}"}
	if build, _ := debug.ReadBuildInfo(); slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		args = append(args, "-race") // which the other tests have built already
	}
	for _, m := range importPath.FindAllStringSubmatch(c.surroundings, -1) {
		args = append(args, m[1])
	}
	list := exec.Command("go", args...)
	list.Stderr = t.Output()
	out, err := list.Output()
	require.NoError(t, err)
	exports := map[string]string{}
	for line := range strings.Lines(string(out)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), "=")
		exports[path] = file
	}
	c.packages = importer.ForCompiler(c.files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	return c
}

// check returns what is wrong with an example that starts at the given line of a page.
func (c *compiler) check(page string, line int, example string) (problems []error) {
	example = fmt.Sprintf("\n//line %s:%d\n%s", page, line, example)
	if !strings.Contains(example, "\nfunc ") {
		example = "func _() error {" + example + "return nil\n}"
	}
	file, err := parser.ParseFile(c.files, "surroundings.go", c.surroundings+example, 0)
	if err != nil {
		return []error{err}
	}
	config := types.Config{Importer: c.packages, Error: func(err error) {
		if !strings.HasSuffix(err.Error(), " and not used") && !strings.Contains(err.Error(), "declared and not used") {
			problems = append(problems, err)
		}
	}}
	_, _ = config.Check("example", c.files, []*ast.File{file}, nil) // it has reported each error above
	return problems
}

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func TestExamplesCompile(t *testing.T) {
	c := newCompiler(t)
	require.NotEmpty(t, c.check("wrong", 1, "db.NoSuchMethod()\n"))
	today, err := filepath.Glob("../../../docs/*.md")
	require.NoError(t, err)
	for _, pages := range [][]string{append(today, "../../../README.md", "../../../CHANGELOG.md"), {"testdata/released.md"}} {
		examples := 0
		for _, page := range pages {
			text := read(t, page)
			for _, at := range goBlock.FindAllStringSubmatchIndex(text, -1) {
				examples++
				for _, problem := range c.check(page, 1+strings.Count(text[:at[2]], "\n"), text[at[2]:at[3]]) {
					t.Error(problem)
				}
			}
		}
		require.Greater(t, examples, 30)
	}
}
