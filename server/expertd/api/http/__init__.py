"""HTTP below the routes: the app, its guards, request bodies, errors and streamed replies."""
