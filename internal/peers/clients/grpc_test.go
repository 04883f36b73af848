package clients

import (
	"context"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/dblease/dblease"
	dberrors "github.com/dblease/dblease/errors"
	"github.com/dblease/dblease/internal/testdb"
	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/reqcache"
)

// leasedStream and newGRPCServer are the recipe in docs/migrating.md.
type leasedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s leasedStream) Context() context.Context { return s.ctx }

func newGRPCServer(db *lease.DB) *grpc.Server {
	unary := func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
		err = db.Run(lease.Cached(ctx), info.FullMethod, func(ctx context.Context) error {
			reply, err = handler(ctx, request)
			return err
		})
		if dberrors.Retryable(err) {
			return nil, status.Error(codes.Unavailable, "try again later")
		}
		return reply, err
	}
	streaming := func(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		return db.Run(stream.Context(), info.FullMethod, func(ctx context.Context) error {
			return handler(service, leasedStream{stream, lease.Streaming(ctx)})
		})
	}
	return grpc.NewServer(grpc.ChainUnaryInterceptor(unary), grpc.ChainStreamInterceptor(streaming))
}

// twoReads is a service whose methods each make the same read twice.
type twoReads struct {
	health.UnimplementedHealthServer
	db *lease.DB
}

func (s twoReads) Check(ctx context.Context, _ *health.HealthCheckRequest) (*health.HealthCheckResponse, error) {
	for range 2 {
		if _, err := lease.Get[int](ctx, s.db, "SELECT 1"); err != nil {
			return nil, err
		}
	}
	return &health.HealthCheckResponse{}, nil
}

func (s twoReads) Watch(request *health.HealthCheckRequest, stream health.Health_WatchServer) error {
	reply, err := s.Check(stream.Context(), request)
	if err == nil {
		err = stream.Send(reply)
	}
	<-stream.Context().Done()
	return err
}

func TestGRPC(t *testing.T) {
	testdb.Each(t, func(t *testing.T, b testdb.Backend) {
		var events testdb.Log
		db, err := dblease.Open(t.Context(), pool.Config{URL: b.URL(t), Size: 1, Timeout: time.Second}, lease.WithCache(reqcache.Config{MaxAge: -1}),
			lease.WithObserver(func(_ context.Context, e lease.Event) {
				if word := map[lease.EventKind]string{lease.EventStatement: "sent", lease.EventCacheHit: "hit"}[e.Kind]; word != "" {
					_, _ = events.Write([]byte(word + " " + e.Label + "\n"))
				}
			}))
		require.NoError(t, err)
		defer db.Close()
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		server := newGRPCServer(db)
		health.RegisterHealthServer(server, twoReads{db: db})
		var serving sync.WaitGroup
		serving.Go(func() { assert.NoError(t, server.Serve(listener)) })
		defer serving.Wait()
		defer server.GracefulStop()
		conn, err := grpc.NewClient("passthrough:///"+listener.Addr().String(), grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()))
		require.NoError(t, err)
		defer conn.Close()
		client := health.NewHealthClient(conn)

		stream, err := client.Watch(t.Context(), &health.HealthCheckRequest{})
		require.NoError(t, err)
		_, err = stream.Recv()
		require.NoError(t, err)
		_, err = client.Check(t.Context(), &health.HealthCheckRequest{})
		require.NoError(t, err, "the open stream has left the only connection free")
		const watch, check = " /grpc.health.v1.Health/Watch\n", " /grpc.health.v1.Health/Check\n"
		require.Equal(t, "sent"+watch+"sent"+watch+"sent"+check+"hit"+check, events.String())

		_, held, err := db.Acquire(t.Context(), "hog")
		require.NoError(t, err)
		defer held.Release()
		_, err = client.Check(t.Context(), &health.HealthCheckRequest{})
		require.Equal(t, codes.Unavailable, status.Code(err))
	})
}
