package sqlite

import (
	"database/sql/driver"
	"fmt"
	"regexp"
	"strings"
)

// This file finds out in which forms a database holds times. It reads rows from both ends of each table, which is where the
// oldest and the newest writer have left theirs, so that Open stays quick however large the file is.

const (
	glanceRows = 100    // from each end, of every column
	searchRows = 20_000 // from each end, of the columns that may hold times, if the glance has not settled it
)

var (
	timeText = regexp.MustCompile(`^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d{1,9})?(?:( [-+]\d{4} \S+(?: m=\S+)?)|([-+]\d\d:\d\d))?$`)
	timeType = regexp.MustCompile(`(?i)date|time`)
	sqlClock = regexp.MustCompile(`(?i)current_|now|subsec`)
)

// sighting is a set of the kinds of text that a column has shown.
type sighting uint8

const (
	sawString  sighting = 1 << iota // stringForm
	sawOffset                       // offsetForm
	sawCoarse                       // ownForm in seconds or milliseconds, as SQLite's own functions write it too
	sawPrecise                      // ownForm with any other fraction
	sawOther
)

func sightingOf(text string) sighting {
	switch m := timeText.FindStringSubmatch(text); {
	case m == nil:
		return sawOther
	case m[2] != "":
		return sawString
	case m[3] != "":
		return sawOffset
	case m[1] == "", len(m[1]) == len(".000"):
		return sawCoarse
	}
	return sawPrecise
}

// timeColumn is a column, which may prove to hold no times.
type timeColumn struct {
	table, name string
	declared    bool // its type is one for times
	clocked     bool // its default is the current time
	saw         sighting
}

func (c timeColumn) String() string { return c.table + "." + c.name }

// mayHoldTimes leaves out a column of free text, some of which only happens to be a time.
func (c timeColumn) mayHoldTimes() bool { return c.declared || c.saw != 0 && c.saw&sawOther == 0 }

func (c timeColumn) foreignForms() (forms []timeForm) {
	if c.mayHoldTimes() && c.saw&sawString != 0 {
		forms = append(forms, stringForm)
	}
	if c.mayHoldTimes() && c.saw&sawOffset != 0 {
		forms = append(forms, offsetForm)
	}
	return forms
}

// claim returns the form that the column asks for. Coarse times beside another driver's count as dblease's, unless they are the
// column's default, since a program fills a column either from its arguments or from SQL.
func (c timeColumn) claim() (timeForm, claim) {
	foreign, coarse := c.foreignForms(), c.saw&sawCoarse != 0
	switch {
	case c.saw&sawPrecise != 0, coarse && !c.clocked && len(foreign) > 0:
		return ownForm, surelyOurs
	case len(foreign) > 0:
		return foreign[0], otherDriver
	case coarse:
		return ownForm, maybeOurs
	}
	return ownForm, noClaim
}

// surveyedTable is a table and what its columns have shown.
type surveyedTable struct {
	from    string
	orders  []string // one for each end that can be read without sorting
	columns []timeColumn
	longer  bool // it has more rows than were read
}

// surveyTimes returns every column of every ordinary table, with what it holds.
func (c *conn) surveyTimes() ([]timeColumn, error) {
	tables, err := c.listTables()
	if err != nil {
		return nil, err
	}
	var columns []timeColumn
	for _, limit := range []int{glanceRows, searchRows} {
		columns = nil
		for _, t := range tables {
			if err := c.survey(t, limit); primaryCode(err) == codeBusy {
				return nil, err // any other failure is one of this table alone, and its own queries will meet it
			}
			columns = append(columns, t.columns...)
		}
		var seen sighting
		for _, column := range columns {
			seen |= column.saw
		}
		if seen&sawPrecise != 0 && seen&(sawString|sawOffset) == 0 { // the file is dblease's own
			break
		}
	}
	return columns, nil
}

func (c *conn) listTables() (tables []*surveyedTable, err error) {
	rows, err := c.ask(`SELECT t.schema, t.name, t.wr, c.name, c.type, coalesce(c.dflt_value, '')
		FROM pragma_table_list t, pragma_table_info(t.name, t.schema) c WHERE t.type = 'table' AND t.name NOT GLOB 'sqlite_*'`)
	for _, row := range rows {
		from := quoteName(row[0].(string)) + "." + quoteName(row[1].(string))
		if len(tables) == 0 || tables[len(tables)-1].from != from {
			orders := []string{""}
			if hasRowID := row[2] == int64(0); hasRowID {
				orders = []string{"ORDER BY _rowid_", "ORDER BY _rowid_ DESC"}
			}
			tables = append(tables, &surveyedTable{from: from, orders: orders, longer: true})
		}
		t := tables[len(tables)-1]
		t.columns = append(t.columns, timeColumn{
			table: row[1].(string), name: row[3].(string),
			declared: timeType.MatchString(row[4].(string)), clocked: sqlClock.MatchString(row[5].(string)),
		})
	}
	return tables, err
}

// survey reads up to limit rows from each end of a table.
func (c *conn) survey(t *surveyedTable, limit int) error {
	var read []*timeColumn
	var texts []string
	for i, column := range t.columns {
		if limit == glanceRows || column.mayHoldTimes() {
			// A long text is not loaded, and modernc does not parse an expression as it would the column.
			read = append(read, &t.columns[i])
			texts = append(texts, fmt.Sprintf("iif(typeof(%s) = 'text', iif(octet_length(%[1]s) < 80, %[1]s, 'long'), NULL)", quoteName(column.name)))
		}
	}
	for _, order := range t.orders {
		if !t.longer || len(read) == 0 {
			break
		}
		rows, err := c.ask(fmt.Sprintf("SELECT %s FROM %s %s LIMIT %d", strings.Join(texts, ", "), t.from, order, limit))
		if err != nil {
			return err
		}
		t.longer = len(rows) == limit
		for _, row := range rows {
			note(read, row)
		}
	}
	return nil
}

func note(columns []*timeColumn, row []driver.Value) {
	for i, value := range row {
		if text, ok := value.(string); ok && text != "" {
			columns[i].saw |= sightingOf(text)
		}
	}
}

func quoteName(name string) string { return `"` + strings.ReplaceAll(name, `"`, `""`) + `"` }
