package dburl

import (
	"errors"
	"regexp"
	"strings"
)

var (
	hostKeyword  = regexp.MustCompile(`(^|\s)host\s*=`)
	commaBetween = regexp.MustCompile(`\s*[,;]\s+(\w+\s*=|(?i:postgres(ql)?://))`)
)

// Split cuts a list of PostgreSQL's URLs or keyword strings. White space, commas and semicolons may also stand inside one of those, so
// a new one begins only at a scheme, or where the list's first keyword comes again. But if keyword strings have a comma and a space between
// them, only that counts.
func Split(list string) (urls []string, err error) {
	list = strings.Trim(list, ",; \t\r\n")
	start := `(?i:postgres(ql)?://)`
	if first := keywords.FindString(list); first != "" {
		start += "|" + strings.TrimRight(first, "= \t\r\n") + `\s*=`
	}
	separator := regexp.MustCompile(`[\s,;]+(` + start + `)`)
	if keywords.MatchString(list) && commaBetween.MatchString(list) {
		separator = commaBetween
	}
	for list != "" {
		url, rest := list, ""
		if at := separator.FindStringSubmatchIndex(list); at != nil {
			url, rest = list[:at[0]], list[at[2]:]
		}
		if len(hostKeyword.FindAllString(url, 2)) > 1 || !keywords.MatchString(url) && strings.ContainsAny(url, " \t\r\n") {
			return nil, errors.New("it is not clear where one server ends; want postgres:// URLs, separated by spaces or commas")
		}
		urls = append(urls, url)
		list = rest
	}
	return urls, nil
}
