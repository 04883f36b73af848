package oracle

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	dberrors "github.com/dblease/dblease/errors"
)

// outcome is all that a caller can see of a call.
type outcome struct {
	columns, rows []string
	tag           string // or the count of rows
	lastID        int64
	parts         []outcome // of a batch
	err           error
	early         bool // the error came from Query, and not from its rows
	partial       bool // the rows were left open
}

func fromResult(result sql.Result, err error) (o outcome) {
	o = outcome{err: err, tag: "0"}
	if err != nil {
		return o
	}
	defer func() { _ = recover() }() // modernc has no result for a text with no statement
	n, _ := result.RowsAffected()
	o.tag = fmt.Sprint(n)
	o.lastID, _ = result.LastInsertId() // PostgreSQL has none
	return o
}

// ran reports whether the statement has succeeded, even if its rows were not what the caller wanted.
func (o outcome) ran() bool {
	return o.err == nil || errors.Is(o.err, sql.ErrNoRows) || scanError.MatchString(o.err.Error())
}

var scanError = regexp.MustCompile(`scannable dest|non-struct dest|number of field descriptions|can't scan into`)

func fromTag(tag pgconn.CommandTag, err error) outcome {
	if err != nil {
		return outcome{err: err}
	}
	return outcome{tag: tag.String()}
}

func describeRow(cells []any) string {
	var texts []string
	for _, cell := range cells {
		if number, ok := cell.(pgtype.Numeric); ok {
			cell, _ = number.Value()
		}
		texts = append(texts, fmt.Sprintf("%#v", cell))
	}
	return strings.Join(texts, ", ")
}

// classOf returns what a program can test an error for.
func classOf(err error) string {
	if err == nil {
		return ""
	}
	class := "error " + dberrors.Code(err)
	for _, known := range []error{
		sql.ErrNoRows, pgx.ErrNoRows, pgx.ErrTxCommitRollback, context.Canceled, context.DeadlineExceeded, dberrors.ErrConnectionTimeout,
		dberrors.ErrNoLease, dberrors.ErrLeaseEnded, dberrors.ErrLeaseOccupied, dberrors.ErrUnavailable, dberrors.ErrOutcomeUnknown,
	} {
		if errors.Is(err, known) {
			class += " (" + known.Error() + ")"
		}
	}
	if errors.As(err, new(pgx.ErrPreprocessingBatch)) {
		class += " (in preprocessing)"
	}
	if strings.Contains(err.Error(), "panicked") {
		class += " (panic)"
	}
	return class
}

// String returns what is compared.
func (o outcome) String() string {
	if o.err != nil && len(o.rows) == 0 {
		o.columns = nil // whether those came before the error depends on the protocol
	}
	parts := []string{classOf(o.err), o.tag}
	if o.early {
		parts = append(parts, "from Query")
	}
	if o.lastID != 0 {
		parts = append(parts, fmt.Sprint("ID ", o.lastID))
	}
	for _, list := range []string{fmt.Sprint(o.columns), fmt.Sprintf("%q", o.rows), fmt.Sprint(o.parts)} {
		if list != "[]" {
			parts = append(parts, list)
		}
	}
	return "{" + strings.TrimSpace(strings.Join(parts, " ")) + "}"
}
