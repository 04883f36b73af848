package catalog

import (
	"encoding/json"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/dblease/dblease/internal/classify"
	"github.com/dblease/dblease/pool"
)

// tree is what matters in the stored form of a view, a policy, a default or a constraint. That form names every function
// and relation by its OID, as the engine resolved it, and includes PostgreSQL's own functions, which pg_depend omits.
type tree struct {
	class               pool.Class
	calls, reads, types []uint32
	targets             []uint32          // the relations that it writes, if it is a rule or the body of a function
	events              classify.Events   // what it may do to any of those
	ofServer            bool              // it reads one of the server's own settings
	readsSettings       bool              // it reads any setting
	sets                classify.Settings // that it changes until the transaction ends
}

// UnmarshalJSON reads a list of stored expressions.
func (t *tree) UnmarshalJSON(data []byte) error {
	var texts []string
	err := json.Unmarshal(data, &texts)
	*t = readTrees(texts)
	return err
}

// The OIDs of built-in functions never change.
const (
	oidCurrentSetting, oidCurrentSettingOrNull = 2077, 3294
	oidSetConfig                               = 2078
)

var (
	treeField = regexp.MustCompile(`:(funcid|opfuncid|aggfnoid|winfnoid|relid|resulttype|commandType) (\d+)|` +
		`\{SQLVALUEFUNCTION :op [0-8] |\{TABLESAMPLECLAUSE|\{ROWMARKCLAUSE|\{NEXTVALUEEXPR`)
	// lockedForWriting matches what follows the OID of a relation that is the target of a write.
	lockedForWriting = regexp.MustCompile(`^( :\w+ \w+){0,2} :rellockmode 3 `)
	dottedText       = regexp.MustCompile(`^\{CONST .*\[[-\d ]* 46 `)
	clockText        = regexp.MustCompile(` (110 111 119|116 111 100 97 121|116 111 109 111 114|121 101 115 116 101) `) // as bytes
	textToTime       = regexp.MustCompile(`:resulttype (1082|1083|1114|1184|1266) :resultcollid \d+ :coerceformat`)
	constTrue        = regexp.MustCompile(`^\{CONST .*:constvalue 1 \[ 1 `)
)

func readTrees(texts []string) (t tree) {
	for _, text := range texts {
		if strings.Contains(text, "{COERCEVIAIO") && (clockText.MatchString(text) || textToTime.MatchString(text)) {
			t.class |= pool.Volatile // 'now'::text::date, or a column that may hold 'now'
		}
		for _, m := range treeField.FindAllStringSubmatchIndex(text, -1) {
			if m[2] < 0 && strings.HasPrefix(text[m[0]:], "{ROWMARK") {
				t.class |= pool.Locks
			} else if m[2] < 0 {
				t.class |= pool.Volatile // the clock, or chance
			} else {
				number, _ := strconv.ParseUint(text[m[4]:m[5]], 10, 32) // the pattern allows only digits
				t.add(text[m[2]:m[3]], uint32(number), text[m[1]:])
			}
		}
	}
	return t
}

// add takes one numbered field. rest is the text after it.
func (t *tree) add(field string, number uint32, rest string) {
	const firstUserOID = 16384
	list := &t.calls
	switch {
	case field == "commandType":
		t.command(number, rest)
		return
	case field == "relid" && lockedForWriting.MatchString(rest):
		list = &t.targets
	case field == "relid":
		list = &t.reads
	case field == "resulttype" && number < firstUserOID:
		return
	case field == "resulttype":
		list = &t.types
	case number == oidCurrentSetting, number == oidCurrentSettingOrNull:
		t.readsSettings = true
		if args := arguments(rest); len(args) == 0 || !dottedText.MatchString(args[0]) {
			t.class = t.class | pool.Volatile
			t.ofServer = true // not a custom setting
		}
		return
	case number == oidSetConfig:
		if args := arguments(rest); len(args) == 3 && constTrue.MatchString(args[2]) {
			t.class |= pool.Locks
			t.sets |= classify.CustomSettings
			if !dottedText.MatchString(args[0]) {
				t.class |= pool.Doubt // it may be the role or the search path
			}
			return
		}
	}
	if number != 0 && !slices.Contains(*list, number) {
		*list = append(*list, number)
	}
}

// command takes the kind of a statement. rest is the text after it.
func (t *tree) command(number uint32, rest string) {
	const selects, updates, inserts, deletes = 1, 2, 3, 4
	switch number {
	case selects:
		return
	case updates:
		t.events |= classify.Update
	case deletes:
		t.events |= classify.Delete
	case inserts:
		t.events |= classify.Insert
		if strings.Contains(rest, "{ONCONFLICTEXPR") {
			t.events |= classify.Update
		}
	default: // a MERGE, or a command with no target
		t.events |= classify.Insert | classify.Update | classify.Delete
	}
	t.class |= pool.Write
}

// arguments returns the nodes in the first list of arguments in text.
func arguments(text string) (args []string) {
	_, text, _ = strings.Cut(text, ":args (")
	for i, start, depth := 0, 0, 0; i < len(text) && (depth > 0 || text[i] != ')'); i++ {
		switch text[i] {
		case '\\':
			i++
		case '{':
			depth++
			if depth == 1 {
				start = i
			}
		case '}':
			depth--
			if depth == 0 {
				args = append(args, text[start:i])
			}
		}
	}
	return args
}
