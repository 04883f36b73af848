package postgres

import (
	"context"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/dblease/dblease/internal/dburl"
	"github.com/dblease/dblease/pool"
	"github.com/dblease/dblease/pool/postgres/internal/standby"
)

// replicaTimeout bounds the making of a connection to a standby, since the caller could be using the primary instead.
const replicaTimeout = time.Second

// replica is a pool on one standby. It implements [pool.Replica].
type replica struct{ *Pool }

func (r replica) Name() string        { return r.standby.Name() }
func (r replica) Health() pool.Health { return r.standby.Health() }

func (r replica) Await(ctx context.Context, need pool.Need) (pool.Progress, bool) {
	return r.standby.Await(ctx, need)
}

// openPrimary makes a pool, with one for each standby, and no connection.
func openPrimary(ctx context.Context, cfg pool.Config, o options) (*Pool, error) {
	primary, err := configure(cfg, o, time.Now())
	if err != nil {
		return nil, err
	}
	if len(cfg.Replicas) > 0 {
		primary.watch = standby.NewWatch(primary.server, primary.cfg.ReplicaLag)
	}
	if err := primary.start(ctx); err != nil {
		return nil, err
	}
	for i, url := range cfg.Replicas {
		if err := primary.addReplica(ctx, cfg, url, o); err != nil {
			_ = primary.Close(ctx) // nobody holds a connection
			return nil, fmt.Errorf("dblease: DATABASE_POOL_REPLICAS (Config.Replicas[%d]) is not a usable PostgreSQL URL: %s",
				i, strings.NewReplacer("dblease: ", "", "DATABASE_URL", "it").Replace(err.Error()))
		}
	}
	return primary.Pool, nil
}

func (p *Pool) addReplica(ctx context.Context, cfg pool.Config, url string, o options) error {
	cfg.URL = url
	cfg.Size = p.cfg.Size
	cfg.Timeout = replicaTimeout
	cfg.Replicas = nil
	o.isReplica = true
	r, err := configure(cfg, o, p.slots.Config().Epoch)
	if err != nil {
		return err
	}
	r.standby = p.watch.Add(dburl.Redact(net.JoinHostPort(r.address.Host, fmt.Sprint(r.address.Port))), r.server)
	if err := r.start(ctx); err != nil {
		return err
	}
	p.replicas = append(p.replicas, replica{r.Pool})
	return nil
}

// WatchReplicas implements [pool.Pool].
func (p *Pool) WatchReplicas(mark func() uint64, warn func(replica, problem string)) (replicas []pool.Replica) {
	if p.watch == nil || !p.watch.Start(mark, warn) {
		return nil
	}
	for _, r := range p.replicas {
		replicas = append(replicas, r)
	}
	return replicas
}
