"""HTTP below the routes: the app, its middleware, request bodies, errors and streamed replies."""
