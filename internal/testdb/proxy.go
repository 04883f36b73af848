package testdb

import (
	"net"
	"net/url"
	"regexp"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Proxy stands between a client and a PostgreSQL server on loopback, and counts round trips. Goroutines may share it.
type Proxy struct {
	URL   string // the server's, by way of the proxy
	trips atomic.Int64
	sent  Log
	era   atomic.Int64 // connections from an earlier one are silent
}

// NewProxy starts a proxy that delays each answer. Close it after its clients.
func NewProxy(address string, delay time.Duration) (p *Proxy, closeAll func(), err error) {
	u, err := url.Parse(address)
	if err != nil {
		return nil, nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, nil, err
	}
	server := u.Host
	u.Host = listener.Addr().String()
	p = &Proxy{URL: u.String()}
	var running sync.WaitGroup
	running.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			running.Go(func() { p.serve(client, server, delay) })
		}
	})
	return p, func() { _ = listener.Close(); running.Wait() }, nil
}

// Through returns a proxy that lasts as long as the test.
func Through(t testing.TB, address string) *Proxy {
	p, closeAll, err := NewProxy(address, 0)
	require.NoError(t, err)
	t.Cleanup(closeAll)
	return p
}

// aside matches what a pool sends now and then on its own account, which does not count: a look at the schema, a check of an
// idle connection, and the questions by which it follows its replicas.
var aside = regexp.MustCompile(`seqcache > 1\)\) FROM|-- ping|pg_walfile_name|dblease_identity|SELECT pg_catalog.pg_is_in_recovery`)

func (p *Proxy) serve(client net.Conn, address string, delay time.Duration) {
	defer client.Close()
	server, err := net.Dial("tcp", address)
	if err != nil {
		return
	}
	var asked atomic.Bool // the client has spoken since the server last did
	era := p.era.Load()
	passes := func() bool { return p.era.Load() == era }
	var answers sync.WaitGroup
	answers.Go(func() {
		defer client.Close()
		relay(client, server, passes, func([]byte) {
			if asked.Swap(false) {
				time.Sleep(delay)
			}
		})
	})
	relay(server, client, passes, func(data []byte) {
		if !asked.Swap(true) && (delay > 0 || !aside.Match(data)) {
			p.trips.Add(1)
		}
		if delay == 0 {
			_, _ = p.sent.Write(data)
		}
	})
	_ = server.Close()
	answers.Wait()
}

func relay(to, from net.Conn, passes func() bool, before func([]byte)) {
	buffer := make([]byte, 64<<10)
	for n, err := from.Read(buffer); err == nil; n, err = from.Read(buffer) {
		if !passes() {
			continue
		}
		before(buffer[:n])
		if _, err := to.Write(buffer[:n]); err != nil {
			return
		}
	}
}

// Silence drops all further traffic of the connections that are open. New ones work.
func (p *Proxy) Silence() { p.era.Add(1) }

// Trips returns the round trips that fn makes.
func (p *Proxy) Trips(fn func()) int {
	before := p.trips.Load()
	fn()
	return int(p.trips.Load() - before)
}

// Sent returns all that clients have sent, unless the proxy has a delay.
func (p *Proxy) Sent() string { return p.sent.String() }
