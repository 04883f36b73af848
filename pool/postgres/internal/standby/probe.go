package standby

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/dblease/dblease/pool/postgres/internal/link"
)

const (
	answerBy    = 2 * time.Second // a server that takes longer is taken for silent
	identifyGap = time.Second
)

// probe is the watch's connection to one server. It belongs to one goroutine.
type probe struct {
	server   Server
	settings []string // to be compared

	conn       *pgx.Conn
	identity   identity
	identified time.Time
	answered   time.Time
	backoff    time.Duration // before the next question; 0 unless the last has failed

	moves     uint64 // on the primary: the watch's count when it connected
	unchanged int    // on a standby that is behind: how many polls in a row have found it where it was
}

// ask returns the one row of a query. The probe's identity is then no more than identifyGap old.
func (p *probe) ask(ctx context.Context, query string) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, answerBy)
	defer cancel()
	wasConnected := p.conn != nil
	row, err := p.try(ctx, query)
	if err != nil && wasConnected && ctx.Err() == nil { // the connection may have been lost while it was idle
		row, err = p.try(ctx, query)
	}
	p.answered = time.Now()
	switch {
	case err == nil:
		p.backoff = 0
	case link.Permanent(err):
		p.backoff = min(max(2*p.backoff, time.Second), 10*time.Second)
	default:
		p.backoff = min(max(2*p.backoff, 250*time.Millisecond), 2*time.Second)
	}
	return row, err
}

func (p *probe) try(ctx context.Context, query string) (row []string, err error) {
	defer func() {
		if err != nil {
			p.close() // the next connection may lead to a better server
			err = cmp.Or(ctx.Err(), err)
		}
	}()
	if p.conn == nil {
		p.identified = time.Time{}
		p.conn, err = p.server.Connect(ctx)
		if err != nil {
			return nil, err
		}
	}
	if time.Since(p.identified) >= identifyGap {
		p.identified = time.Now()
		p.identity, err = p.identify(ctx)
		if err != nil {
			return nil, err
		}
	}
	return p.queryRow(ctx, query)
}

func (p *probe) queryRow(ctx context.Context, query string, params ...[]byte) (row []string, err error) {
	result := p.conn.PgConn().ExecParams(ctx, query, params, nil, nil, nil).Read()
	if result.Err != nil {
		return nil, result.Err
	}
	for _, value := range result.Rows[0] {
		row = append(row, string(value))
	}
	return row, nil
}

func (p *probe) close() {
	if p.conn != nil {
		_ = p.conn.Close(link.EndedContext()) // it has nothing to lose
		_ = p.conn.PgConn().Conn().Close()
		p.conn = nil
	}
}
