package main

import (
	"context"
	"time"

	"github.com/dblease/dblease/lease"
	"github.com/dblease/dblease/lease/jobs"
)

// setUpJobs returns a runner, and the job that tells an author about the comment with a given ID.
func setUpJobs(ctx context.Context, db *lease.DB) (*jobs.Runner, *jobs.Kind[int64], error) {
	cfg, err := jobs.ConfigFromEnv()
	if err != nil {
		return nil, nil, err
	}
	queue, err := jobs.NewDatabaseQueue(ctx, db)
	if err != nil {
		return nil, nil, err
	}
	runner := jobs.NewRunner(db, queue, cfg)

	notify := jobs.Register(runner, "notify author", func(ctx context.Context, comment int64) error {
		var p post
		err := db.GetContext(ctx, &p, `SELECT p.id, a.name AS author FROM comments c
			JOIN posts p ON p.id = c.post_id JOIN authors a ON a.id = p.author_id WHERE c.id = $1`, comment)
		if err == nil {
			db.Logger().Info("new comment", "author", p.Author, "post", p.ID) // a real blog would send mail
		}
		return err
	})

	jobs.Register(runner, "count comments", func(ctx context.Context, _ struct{}) error {
		var n int
		err := db.GetContext(ctx, &n, "SELECT count(*) FROM comments")
		if err == nil {
			db.Logger().Info("hourly count", "comments", n)
		}
		return err
	}).Every(time.Hour, struct{}{})

	return runner, notify, nil
}
