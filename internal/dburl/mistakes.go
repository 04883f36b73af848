package dburl

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// A setting is often pasted together with what stood around it, or before it was filled in. Almost any text is a valid name for a
// file, and PostgreSQL's driver falls back on a default server, so such a mistake would open some other database. No message here quotes
// the text, since nobody can say where a password is in it.

// mistake is a sign that a text is not what its writer meant.
type mistake struct {
	pattern string
	cause   string // it follows the setting's name
}

// The causes that several signs share.
const (
	alone        = "want the URL alone"
	wantURL      = "want a URL such as sqlite:app.db or postgres://user@host/name"
	hasVariable  = "has a variable that was not replaced by its value"
	hasComment   = "ends in a comment; " + alone
	hasInnerURL  = "has something before its URL, or a second URL; " + alone
	hasName      = "starts with a setting's name; " + alone
	hasSwallowed = "has one setting inside the value of another; separate them with & in a URL, and with spaces in a string such as host=db dbname=app"
)

const extension = `\.(?i:db3?|s3db|sl3|sqlite3?)`

var knownFile = regexp.MustCompile(extension + `$`)

func placeholder() mistake {
	return mistake{`[<>]|^\[[^:]*\]$`, "has a placeholder that was not filled in"}
}

func serverName() mistake {
	const host = `localhost|\d+(\.\d+){3}|\[[\da-f:]+\]|[\w.-]+\.(com|net|org|io|co|dev|tech|cloud|internal)`
	return mistake{`(?i)^(.*@)?(` + host + `)(/|$)|^[^/\\]*:\d+(/|$)`, "is only a server's address; want postgres://user@host:port/name"}
}

// inAnyName lists what is looked for in the name of each new SQLite file.
func inAnyName() []mistake {
	return []mistake{
		{`[\p{Cc}\p{Cf}\x{FFFD}]`, "has a line break or another invisible character"},
		{`^(\$ +)?(psql|pgcli|sqlite3?|export|set|setx|env|ENV)\s`, "starts with a command; " + alone},
		{"\\$[{(A-Za-z_]|[{}`]|^%[A-Z_]{3,}%", hasVariable},
		placeholder(),
		{`\s#(\s|[^.]*$)|` + extension + `\s*#`, hasComment},
		{`(?i)://|\b(sqlite3?|file|postgres(ql)?):`, hasInnerURL},
		{`["“”‘’]|^'|'$`, "has a quotation mark; " + alone},
		{extension + `[\s;,&]`, "has more text after the file's name; " + alone + ", with any parameters after a ?"},
		{`^[\w ]*[ _A-Z]\w*\s*(=|: )`, hasName},
	}
}

// inBareWords lists what is also looked for if there is no scheme, and the name does not end as that of a SQLite file usually does.
func inBareWords() []mistake {
	const words = `null|nil|none|undefined|true|false|todo|tbd|x+|\.{3}|-|change.?(me|this|it)|replace.?me|your[^/]*|placeholder|redacted|` +
		`memory|sqlite3?|postgres(ql)?|\w*(_url|_uri|_dsn)`
	return []mistake{serverName(), {`(?i)^(` + words + `|[^/\\.]* [^/\\.]*)$`, "is a word or a phrase, and no URL; " + wantURL}}
}

func firstOf(text string, mistakes ...mistake) error {
	for _, m := range mistakes {
		if regexp.MustCompile(m.pattern).MatchString(text) {
			return fmt.Errorf("dblease: DATABASE_URL %s", m.cause)
		}
	}
	return nil
}

// CheckNewFile refuses a SQLite URL that names no existing file, and seems not to be meant as the name of a new one.
func (u URL) CheckNewFile() error {
	path, err := u.File()
	if path == "" || err != nil || exists(path) {
		return nil
	}
	name, _, _ := strings.Cut(u.Rest, "?")
	if exists(filepath.Dir(path)) {
		name = name[strings.LastIndexAny(name, "/"+string(filepath.Separator))+1:]
	}
	err = firstOf(name, inAnyName()...)
	odd := !knownFile.MatchString(name)
	if err == nil && odd && u.Scheme == "" && strings.HasPrefix(u.Rest, name) {
		err = firstOf(name, inBareWords()...)
	}
	if err == nil && odd {
		err = firstOf(name, mistake{`[:=@;,|*]`, "does not look like the name of a file; " + wantURL})
	}
	if err != nil {
		return fmt.Errorf("%w. If you do mean a new SQLite file of that name, create it empty first", err)
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

var (
	quoted = regexp.MustCompile(`'(\\.|[^\\'])*'`)
	// foreignKeyword matches the name of a variable, or another driver's name for a part of the address.
	foreignKeyword = regexp.MustCompile(`(?i)^(host(name)?|server|address|port|db|dbname|database|user(name|_?id)?|uid|pass(word)?|pwd|sslmode|` +
		`conn(ection)?(_?str(ing)?)?|(pg|postgres_|db_|database_)[a-z_]+|\w*(url|uri|dsn))$`)
)

// CheckText refuses a PostgreSQL URL or keyword string that the driver would read as other than it was meant.
func (u URL) CheckText() error {
	if u.Scheme != "" {
		return firstOf(u.Rest,
			mistake{`\s#`, hasComment},
			mistake{`^//:@`, "has an empty user name and password, as if the variables in it were not set"},
			mistake{`^[^?]*\s\w+\s*=`, "mixes a URL with a string such as host=db dbname=app; put the parameters after a ?"})
	}
	return firstOf(quoted.ReplaceAllString(u.Rest, "''"),
		mistake{`\s#[^=]*$|\s#\s`, hasComment},
		mistake{`(^|\s)\w+=\s+\w+=`, "has a keyword with no value, which would take the next keyword for it; write ''"},
		mistake{`^\w+\s*=\s*["']?(host|dbname|user|port|postgres(ql)?)(=|://)`, hasName})
}

// CheckParts does the same for what the driver has made of it: the host, user and database, and the settings for the server.
func (u URL) CheckParts(host, user, database string, settings map[string]string) error {
	password := mistake{`(?i)(password|pwd)\s*=`, hasSwallowed}
	for _, part := range []string{host, user, database} {
		err := firstOf(part, password, mistake{`[;,]\s*\w+\s*=`, hasSwallowed}, mistake{`://`, hasInnerURL},
			mistake{`\$[{(]|^\$|\{\{`, hasVariable}, placeholder())
		if err != nil {
			return err
		}
	}
	for name, value := range settings {
		if u.Scheme == "" && foreignKeyword.MatchString(name) {
			return fmt.Errorf("dblease: DATABASE_URL has the keyword %s, which PostgreSQL does not know; %s, or a string such as "+
				"host=db dbname=app user=app", name, alone)
		}
		if err := firstOf(name+" "+value, password, mistake{`^\S*://|^\S* +postgres(ql)?://`, hasInnerURL}); err != nil {
			return err
		}
	}
	return nil
}
