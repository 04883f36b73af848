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
	hasInvisible = "has a line break, a stray space or another invisible character"
	hasQuote     = "has a quotation mark; " + alone
	hasComment   = "ends in a comment; " + alone
	hasInnerURL  = "has something before its URL, or a second URL; " + alone
	hasName      = "starts with a setting's name; " + alone
	hasSwallowed = "has one setting inside the value of another; separate them with & in a URL, and with spaces in a string such as host=db dbname=app"
)

const extension = `\.(?i:db3?|s3db|sl3|sqlite3?)`

var knownFile = regexp.MustCompile(extension + `$`)

func variable() mistake {
	return mistake{`\$[{(]|\$[A-Z_]{2}|\{\{|^%[A-Za-z_]+%$|^%[A-Z_]{3,}%`, "has a variable that was not replaced by its value"}
}

func placeholder() mistake {
	return mistake{`^<|>$|/<|^\[[^:]*\]$`, "has a placeholder that was not filled in"}
}

func serverName() mistake {
	const host = `localhost|\d+(\.\d+){3}|\[[\da-f:]+\]|[\w.-]+\.(com|net|org|internal)|[\w.-]+\.[\w-]+\.(io|co|dev|tech|cloud|local)`
	return mistake{`(?i)^(.*@)?(` + host + `)(/|$)|^[^/\\]*:\d+(/|$)`, "is only a server's address; want postgres://user@host:port/name"}
}

// inAnyName lists what is looked for in the name of each new SQLite file. A program may make those from data, so it is little.
func inAnyName() []mistake {
	return []mistake{
		{`\p{Cc}`, hasInvisible},
		variable(),
		placeholder(),
		{`\s#(\s|[^.]*$)|` + extension + `\s*#`, hasComment},
		{`(?i)://|\b(sqlite3?|file|postgres(ql)?):`, hasInnerURL},
		{extension + "[\"'”’`]$", hasQuote},
		{extension + `([;,&)\\]|\s[^(]|\.$)`, "has more text after the file's name; " + alone + ", with any parameters after a ?"},
	}
}

// atTheStart lists what is looked for in a path that does not start with a folder which exists.
func atTheStart() []mistake {
	return []mistake{
		{`^[\s\p{Cf}\p{Z}]`, hasInvisible},
		{`^(\$ +)?(psql|pgcli|sqlite3?|export|set|setx|env|ENV)[\s;]`, "starts with a command; " + alone},
		{"^[\"'“”‘’`]", hasQuote},
		{`^([A-Z_]+|Data Source)\s*(=|: )`, hasName},
	}
}

// inOddNames lists what is also looked for there if the name does not end as that of a SQLite file usually does.
func inOddNames(hasScheme bool) []mistake {
	const noFile = "does not look like the name of a file; " + wantURL
	if hasScheme {
		return []mistake{{`[:=@;,|*${}]|^memory$`, noFile}}
	}
	const words = `null|nil|none|undefined|true|false|todo|tbd|x+|change.?(me|this|it)|replace.?me|your[-_].*|placeholder|redacted|` +
		`memory|sqlite3?|postgres(ql)?|(db|database)_(url|uri|dsn)`
	return []mistake{
		serverName(),
		{`^(?i:` + words + `|[^.]* [^.]*)$|(^|\.)[A-Z]+(_[A-Z]+)+$`, "is a word or a phrase, and no URL; " + wantURL},
		{`[^\p{L}\p{M}\p{N} ._+/\\-]|^[^\p{L}.]*$|^__|[.-]$|^[A-Za-z0-9+]{32,}$`, noFile},
	}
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
	written, _, _ := strings.Cut(u.Rest, "?")
	name := written
	if exists(filepath.Dir(path)) {
		name = name[strings.LastIndexAny(name, "/"+string(filepath.Separator))+1:]
	}
	mistakes := inAnyName()
	if name == written {
		mistakes = append(atTheStart(), mistakes...)
	}
	if name == written && !knownFile.MatchString(name) {
		mistakes = append(mistakes, inOddNames(u.Scheme != "")...)
	}
	err = firstOf(name, mistakes...)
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
	quoted = regexp.MustCompile(`\\.|'(\\.|[^\\'])*'`)
	// foreignKeyword matches the name of a variable, or another driver's name for a part of the address.
	foreignKeyword = regexp.MustCompile(`(?i)^(host(name)?|server|address|filename|data_?source|port|db|dbname|database|user(name|_?id)?|uid|pass(word)?|pwd|sslmode|` +
		`conn(ection)?(_?str(ing)?)?|(pg|postgres_|db_|database_)[a-z_]+|\w*(url|uri|dsn))$`)
)

// CheckText refuses a PostgreSQL URL or keyword string that the driver would read as other than it was meant.
func (u URL) CheckText() error {
	if u.Scheme != "" {
		return firstOf(u.Rest,
			mistake{`\s#`, hasComment},
			mistake{`^//:?@:?(/|$)`, "has an empty user name and host, as if the variables in it were not set"},
			mistake{`(?i)^//[^:@/]*%3A[^:@/]*@`, "has %3A in its user name; write the colon before the password as it is, or give such a name as ?user="},
			mistake{`^[^?]*\s\w+\s*=`, "mixes a URL with a string such as host=db dbname=app; put the parameters after a ?"})
	}
	return firstOf(quoted.ReplaceAllString(u.Rest, "''"),
		mistake{`\s#[^=]*$|\s#\s`, hasComment},
		mistake{`(^|\s)\w+=\s+\w+=`, "has a keyword with no value, which would take the next keyword for it; write ''"},
		mistake{`^\w+\s*=\s*["']?postgres(ql)?://|^[A-Z_]+\s*=\s*["']?(host|dbname|user|port)=`, hasName})
}

// CheckParts does the same for what the driver has made of it: the names of the hosts, user and database, and the settings for the server.
func (u URL) CheckParts(names []string, settings map[string]string) error {
	password := mistake{`(?i)(password|pwd)\s*=`, hasSwallowed}
	for _, name := range names {
		err := firstOf(name, password, mistake{`[;,]\s*\w+\s*=|^(host|port|user|dbname|sslmode)=`, hasSwallowed},
			mistake{`://|,[\w.-]+:\d+`, hasInnerURL}, variable(), mistake{`^<.*>$`, placeholder().cause})
		if err != nil {
			return err
		}
	}
	for name, value := range settings {
		if u.Scheme == "" && foreignKeyword.MatchString(name) {
			return fmt.Errorf("dblease: DATABASE_URL has the keyword %s, which PostgreSQL does not know; %s, or a string such as "+
				"host=db dbname=app user=app", name, alone)
		}
		if name == "options" || name == "application_name" || strings.Contains(name, ".") { // these take any text
			continue
		}
		if err := firstOf(name+" "+value, password, mistake{`://`, hasInnerURL}); err != nil {
			return err
		}
	}
	return nil
}
